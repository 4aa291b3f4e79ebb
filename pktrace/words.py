"""Numbers and addresses in words, for the analysis and the outputs alike. Nothing here escapes text."""

from __future__ import annotations


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def protocol_name(proto: str) -> str:
    return proto.upper().replace("V6", "v6")


def endpoint(address: str | None, port: int | None) -> str:
    address = address or "*"
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def span(span_ns: int) -> str:
    """A wait, no more exactly than a sentence needs it."""
    if span_ns < 9_950_000:
        return f"{span_ns / 1e6:.1f} ms"
    return f"{span_ns / 1e6:.0f} ms" if span_ns < 999_500_000 else f"{span_ns / 1e9:,.1f} s"
