"""A connection's time and its tiers, from packets that scapy builds. The corpus has real ones."""

import random

import pytest
from scapy.layers.inet import IP, TCP

from pktrace.model import Process, Socket, Spent
from tests.unit import builders as b
from tests.unit.test_conclusions import BACK, SECOND, THERE, conclude, sent

MSS, RTT = 1000, 0.1


class Connection:
    """As the host of its `local` end sees it."""

    numbers = iter(range(1, 1 << 30))

    def __init__(self, port=9000, sport=40000, *, local="client", process=None, window=60000, start=0.0):
        self.families, self.next, self.window = [], {"client": 0, "server": 0}, window
        self._ports, self._local, self._process = (sport, port), local, process
        self.send("client", start, flags="S", options=[("MSS", MSS)])
        self.send("server", start + self._way("server"), flags="SA", options=[("MSS", MSS)])
        self.send("client", start + RTT + 0.0005)

    def _way(self, end):
        return 0 if end == self._local else RTT

    def send(self, end, seconds, size=0, *, flags="A", seq=None, ack=None, **fields):
        peer, is_local = "server" if end == "client" else "client", end == self._local
        sport, dport = self._ports if end == "client" else self._ports[::-1]
        ack = self.next[peer] if ack is None else ack
        number = self.next[end] if seq is None else seq
        segment = TCP(
            sport=sport, dport=dport, flags=flags, seq=number, ack=ack, window=self.window, **fields
        )
        if seq is None:
            self.next[end] += size + ("S" in flags or "F" in flags)
        socket = Socket("tcp", THERE.src, dport, 1, "established", self._process)
        verdict = b.SENT if is_local else b.DELIVERED._replace(netns="client", socket=socket)
        addresses = THERE if is_local else BACK
        layers = IP(src=addresses.src, dst=addresses.dst, id=int(1000 * seconds) + 1) / segment / bytes(size)
        self.families.append(
            sent(next(self.numbers), layers, seconds, verdict, sender=self._process if is_local else None)
        )

    def exchange(self, asked, answered):
        self.send("client", asked, 100)
        if self._local == "client":
            self.send("server", asked + RTT)
        self.send("server", answered, 100)
        self.send("client", answered + self._way("client"))
        return self


def upload(rounds, in_flight, *, lose=(), duplicate=False, **options):
    connection = Connection(**options)
    for number in range(rounds):
        seconds, first = RTT + number * RTT + 0.001, connection.next["client"]
        for segment in range(in_flight):
            connection.send("client", seconds + segment / 1e5, MSS)
        if number in lose:
            connection.send("client", seconds + RTT / 2, MSS, seq=first)
        blocks = [("SAck", (first, first + MSS))] if duplicate and number in lose else []
        connection.send("server", seconds + RTT - 0.0001, options=blocks)
    return connection.families


def named(records):
    return [f"{each.cause}/{each.subcause}" for each in records]


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_add_up_and_do_not_depend_on_the_order_in_which_packets_end(seed):
    chance, connection, seconds, thinking = random.Random(seed), Connection(), RTT, 0.0
    for _ in range(chance.randrange(1, 40)):
        asked, think = seconds + chance.uniform(0.06, 0.4), chance.uniform(0.01, 0.5)
        connection.exchange(asked, seconds := asked + RTT + think)
        thinking += think
    late = sorted(
        connection.families, key=lambda each: each.packets[0].time_ns + chance.random() * SECOND / 10
    )

    [in_order], [shuffled] = (
        conclude(each, seconds=60).conversations for each in (connection.families, late)
    )

    assert in_order.time_spent_ns == shuffled.time_spent_ns
    assert sum(in_order.time_spent_ns.values()) == in_order.duration_ns
    assert in_order.time_spent_ns[Spent.THINKING] == pytest.approx(thinking * SECOND, rel=0.01)


def test_a_window_is_blamed_only_if_the_transfer_fills_it():
    filled, roomy = (conclude(upload(30, 8, window=window)) for window in (8000, 60000))

    assert named(filled.findings) == ["slow-transfer/receive-window"]
    assert "8,000 bytes" in filled.findings[0].explanation and "kbit/s" in filled.findings[0].explanation
    assert (named(roomy.findings), named(roomy.notes)) == ([], ["slow-transfer/sender-or-path"])


def test_frequent_loss_is_a_finding_and_a_little_is_a_note():
    frequent, rare = (conclude(upload(30, 10, lose=rounds)) for rounds in (range(0, 30, 2), [7]))

    assert named(frequent.findings) == ["unseen-loss/outbound"]
    assert "5%, 15 of 315 segments" in frequent.findings[0].explanation
    assert not rare.findings and "unseen-loss/outbound" in named(rare.notes)


def test_what_the_receiver_had_twice_was_not_lost():
    conclusion = conclude(upload(30, 10, lose=range(0, 30, 2), duplicate=True))

    assert not conclusion.findings and "unseen-loss/needless" in named(conclusion.notes)
    assert "unseen-loss/outbound" not in named(conclusion.notes)


@pytest.mark.parametrize(
    ("counter", "words"),
    [
        ("client eth0 tx_dropped", "tx_dropped by 15"),
        ("client eth0 rx_dropped", "counted no drops"),
        ("client eth1 tx_dropped", "counted no drops"),
    ],
)
def test_loss_is_not_laid_to_the_network_if_the_card_has_counted_it(counter, words):
    [finding] = conclude(upload(30, 10, lose=range(0, 30, 2)), device_drops={counter: 15}).findings

    assert words in finding.explanation


APP = Process(7, "app")


def served(sport, asked, answered):
    return Connection(8000, sport, local="server", process=APP).exchange(asked, answered).families


def asked_of(port, *exchanges):
    connection = Connection(port, 50000 + port, process=APP)
    for asked, answered in ((0.2, 0.4), *exchanges):
        connection.exchange(asked, answered)
    return connection.families


def test_the_last_tier_comes_first():
    [finding] = conclude([*served(40001, 1, 5.01), *asked_of(5432, (1.01, 5))], seconds=9).findings

    assert "10.0.2.2:5432 waited" in finding.headline and "app in client waited for" in finding.consequences


def test_many_quick_requests_in_a_row_are_one_wait():
    queries = [(1.01 + number / 5, 1.2 + number / 5) for number in range(20)]

    [finding] = conclude([*served(40001, 1, 5.01), *asked_of(5432, *queries)], seconds=9).findings

    assert finding.root_cause == "next-tier" and "20 requests" in finding.explanation


def test_a_wait_that_another_request_can_claim_is_not_guessed():
    """The first request is slow by itself, while the second waits for the database."""
    families = [*served(40001, 1, 4.5), *served(40002, 1.005, 7.01), *asked_of(5432, (1.01, 7))]

    findings = conclude(families, seconds=9).findings

    assert sorted(each.subjects[0].port for each in findings) == [5432, 8000]
    assert any("cannot be told" in each.explanation for each in findings)


def test_a_log_line_is_no_wait():
    log = Connection(514, process=APP)
    log.send("client", 1.01, 100)
    log.send("server", 1.11)

    [finding] = conclude([*served(40001, 1, 5), *log.families], seconds=9).findings

    assert finding.root_cause is None and finding.subjects[0].port == 8000
