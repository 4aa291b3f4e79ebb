"""A connection's time by what it went to: the headers' account, corrected by the sender's socket."""

from __future__ import annotations

from collections import Counter

from pktrace.flows.account import Account
from pktrace.flows.transfer import Transfer
from pktrace.model import Spent

_UNCERTAIN = (Spent.SENDER_OR_PATH, Spent.QUEUE, Spent.NETWORK, Spent.NOT_SENDING)


def shares_of(transfer: Transfer) -> Counter[Spent]:
    """Of the time in which that direction had the word."""
    shares, now, then = Counter(transfer.spent), transfer.socket, transfer.socket_at_first
    if not now or not transfer.last:
        return shares
    sending, window, buffer = (
        now.jiffy_ns * max(total - (then[field] if then else 0), 0) for field, total in enumerate(now[:3])
    )

    def move(amount: int, sources: tuple[Spent, ...], target: Spent) -> None:
        for source in sources:
            taken = max(min(amount, shares[source]), 0)
            shares[source] -= taken
            shares[target] += taken
            amount -= taken

    unsampled = max(transfer.last.time_ns - transfer.sampled_ns, 0) + 2 * now.jiffy_ns
    move(window - shares[Spent.RECEIVE_WINDOW] - shares[Spent.NOT_READING], _UNCERTAIN, Spent.RECEIVE_WINDOW)
    move(buffer - shares[Spent.SEND_BUFFER], (*_UNCERTAIN, Spent.RECEIVE_WINDOW), Spent.SEND_BUFFER)
    move(shares[Spent.SENDER_OR_PATH] - sending - unsampled, (Spent.SENDER_OR_PATH,), Spent.NOT_SENDING)
    move(shares[Spent.SENDER_OR_PATH], (Spent.SENDER_OR_PATH,), Spent.CONGESTION_WINDOW)
    return +shares


def time_spent(account: Account, client: Transfer, server: Transfer) -> dict[Spent, int]:
    """The largest share first."""
    shares = shares_of(client) + shares_of(server)
    shares[Spent.HANDSHAKE] += account.handshake_ns
    shares[Spent.NOT_SENDING] += client.turn_wait_ns
    shares[Spent.THINKING] += server.turn_wait_ns
    return dict((+shares).most_common())
