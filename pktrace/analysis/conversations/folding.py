"""Folds a conversation's consequences into their causes."""

from __future__ import annotations

from pktrace.analysis.conversations.troubles import Rank, Trouble
from pktrace.model import INJECTED

_FOLLOW_FROM_A_CLOSED_WINDOW = ("receive-buffer-full", "socket")


def _sentence(trouble: Trouble) -> str:
    rule = trouble.rule
    return f"{trouble.headline}{f': {rule.text}' if rule and rule.text else ''}."


def fold_alike(troubles: list[Trouble]) -> list[Trouble]:
    """Folds what is only another face of an earlier trouble."""
    roots: list[Trouble] = []
    for trouble in sorted(
        troubles, key=lambda each: (each.cause != "zero-window", each.is_of_an_error, each.rank, each.time_ns)
    ):
        for root in roots:
            is_there = (root.host, root.netns) == (trouble.host, trouble.netns)
            may_cause_an_error = root.rank == Rank.LOSS and not root.is_of_an_error and root.cause != INJECTED
            if trouble.is_of_an_error and may_cause_an_error:
                if root.key != trouble.key:
                    trouble.before, trouble.subjects = "The ICMP error that would tell the sender", {}
                    root.led_to(trouble.key, _sentence(trouble))
                    root.rule = root.rule or trouble.rule
                    root.check = "; ".join(filter(None, (root.check, trouble.check))) or None
            elif is_there and root.cause == "zero-window":
                if not {trouble.cause, trouble.subcause} & set(_FOLLOW_FROM_A_CLOSED_WINDOW):
                    continue
            elif is_there and trouble.cause == "delay" and trouble.subcause == root.cause:
                root.led_to(trouble.key, f"Others {trouble.after}.")
            elif (
                is_there
                and root.is_a_drop
                and root.rank == trouble.rank
                and (root.cause, root.rule) == (trouble.cause, trouble.rule)
            ):
                root.absorb(trouble)
            else:
                continue
            break
        else:
            roots.append(trouble)
    return roots


def fold_or_add(dependent: Trouble, roots: list[Trouble], outcome: str) -> Trouble:
    """A symptom stands by itself unless something was seen that accounts for it. Returns its cause."""
    for root in roots:
        is_loss = root.rank == Rank.LOSS or (root.is_a_drop and dependent.is_an_answer)
        if dependent.cause in ("reset", "refused"):
            is_its_cause = (is_loss and dependent.is_an_answer) or (
                outcome in ("stalled", "never-connected") and root.rank <= Rank.SYMPTOM
            )
        elif dependent.cause == "asymmetric-route":
            is_its_cause = is_loss and root.cause in ("rp-filter", "no-socket", "tcp-invalid", "conntrack")
        else:
            is_held_up = (
                root.cause == "delay" and root.subcause != "application" and dependent.cause == "unanswered"
            )
            is_its_cause = (is_loss or is_held_up) and root.last_ns >= dependent.time_ns
        if not is_its_cause:
            continue
        if dependent.cause == "asymmetric-route":
            root.led_to(dependent.key, f"{dependent.headline}. {dependent.explanation}")
        elif dependent.cause == "full-size-stall":
            root.led_to(dependent.cause, "Smaller packets got through, and full-size segments did not.")
        elif dependent.cause == "reset" or (dependent.cause == "refused" and root.cause != "no-socket"):
            root.led_to(dependent.cause, f"Then the connection {dependent.after}.")
        return root
    roots.append(dependent)
    return dependent


def fold_echoes(troubles: list[Trouble]) -> list[Trouble]:
    roots = sorted(troubles, key=lambda each: (each.rank, each.time_ns))
    for echo in [each for each in roots[1:] if each.rank == Rank.ECHO and not each.is_routine]:
        if root := next((each for each in roots if each is not echo and each.time_ns <= echo.last_ns), None):
            root.led_to(echo.key, f"Later traffic {echo.after}.")
            roots.remove(echo)
    return roots
