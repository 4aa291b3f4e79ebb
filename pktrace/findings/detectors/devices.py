"""Drops that only a device's own counters show, which `pktrace watch` reads."""

from __future__ import annotations

from pktrace.findings.declarations import Severity, Symptom

_COUNTER = Symptom(
    "device-counter",
    "",
    "Its {counter} rose, and the kernel's drop tracepoint does not account for that. They were lost in "
    "the card or its driver, or freed as if all were well.",
    "ip -s -s link show dev {dev}",
    severity=Severity.LOSS,
)
COUNTED = {
    counter: _COUNTER.variant(
        _COUNTER.explanation, subcause=counter, headline=f"{{dev}} in {{netns}} counted packets as {meaning}"
    )
    for counter, meaning in {
        "rx_dropped": "dropped on receipt",
        "rx_errors": "received with errors",
        "tx_dropped": "dropped before sending",
        "tx_errors": "not sent for an error",
    }.items()
}
