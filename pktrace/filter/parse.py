"""From the user's words to a filter tree."""

from __future__ import annotations

from pktrace.filter.pcap_syntax import parse_pcap
from pktrace.filter.source import clean, read_filter_file
from pktrace.filter.tree import Tree

__all__ = ["parse", "read_filter_file"]


def parse(
    text: str | None,
    *,
    where_c: str | None = None,
    ifname: str | None = None,
    netns: str | None = None,
    mark: str | int | None = None,
    container: str | None = None,
    pod: str | None = None,
) -> Tree | None:
    text = clean(text or "")
    return {"test": parse_pcap(text), "headers": [], "where_c": None} if text else None
