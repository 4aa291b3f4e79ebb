"""The lines of -v: a packet's headers, and each hop with its fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.model import Headers, Hop
from pktrace.output.phrases import flow_text, place_text
from pktrace.output.safe import printable
from pktrace.output.times import duration

_MAX_NESTING = 24
_ETHERNET_HEADER = 14
_OPTION_NAMES: dict[str | int, str] = {"SAckOK": "sackOK", "TFO": "fastopen", 30: "mptcp"}


def _layers(headers: Headers) -> tuple[str, list[str]]:
    """Their summary, and TCP's window and options."""
    # Imported here because scapy takes long to load. Importing a layer binds it to Ethernet.
    import scapy.layers.inet
    import scapy.layers.inet6
    import scapy.layers.l2

    if headers.tunnel == "vxlan":
        import scapy.layers.vxlan
    if len(headers.frame) < _ETHERNET_HEADER:
        return "(too short to decode)", []
    try:
        frame = scapy.layers.l2.Ether(headers.frame)
        tcp = frame.getlayer(scapy.layers.inet.TCP) if headers.tcp_seq is not None else None
        summary = str((frame if headers.has_link else frame.payload).summary())
        return summary, [] if tcp is None else _tcp_fields(tcp.window, tcp.options)
    except Exception:  # scapy raises all sorts on a header that is cut off or malformed
        return "(malformed)", []


def _tcp_fields(window: int, options: Sequence[tuple[str | int, object]]) -> list[str]:
    """The window is the header's number, which the handshake's `wscale` shifts."""
    fields = [f"win {window}"]
    for kind, value in options:
        if kind == "SAck" and isinstance(value, tuple):
            fields += [f"sack {left}-{right}" for left, right in zip(value[::2], value[1::2])]
        elif kind == "Timestamp" and isinstance(value, tuple):
            fields.append("ts {} echo {}".format(*value))
        elif kind not in ("NOP", "EOL"):  # of cookies and signatures, only that they are there
            name = _OPTION_NAMES.get(kind) or (f"option {kind}" if isinstance(kind, int) else kind.lower())
            fields.append(f"{name} {value}" if isinstance(value, int) else name)
    return fields


def header_lines(headers: Headers) -> list[str]:
    numbers = {"ttl": headers.ttl, "id": headers.ip_id, "seq": headers.tcp_seq, "ack": headers.tcp_ack}
    fields = [f"{name} {number}" for name, number in numbers.items() if number is not None]
    layers, tcp_fields = _layers(headers)
    return [printable(", ".join(parts)) for parts in ([layers, *fields], tcp_fields) if parts]


def result_text(hop: Hop) -> str:
    """What the hop returned and how long it took, where that is known."""
    text = ""
    if hop.program:
        text = f" = {hop.program.result}"
    elif hop.returned is not None:
        text = f" = {hop.return_name or hop.returned}"
    if hop.duration_ns is not None:
        text += f" ({duration(hop.duration_ns, fine=True)})"
    return printable(text)


def detail_parts(hop: Hop) -> tuple[str, list[str]]:
    """The hop's detail: what fits on its line, and the lines under it, such as a stack."""
    inline = ""
    below = []
    for name, value in hop.detail.items():
        if isinstance(value, list) or "\n" in str(value):
            lines = value if isinstance(value, list) else str(value).split("\n")
            below += [f"{name}:", *(f"  {line.expandtabs(2)}" for line in lines)]
        else:
            inline += f" {name}={value}"
    return printable(inline), [printable(line) for line in below]


def hop_lines(hops: Sequence[Hop], start_ns: int) -> Iterator[str]:
    """`start_ns` is added to the hops' offsets."""
    places = [place_text(hop.netns, hop.dev) for hop in hops]
    place_width = max(map(len, places), default=0)
    for hop, place in zip(hops, places):
        offset = f"+{duration(start_ns + hop.offset_ns, fine=True)}"
        fields = f"{place:{place_width}} {offset:>9}  cpu{hop.cpu:<2} len {hop.len:<5} "
        inline, below = detail_parts(hop)
        if hop.mark:
            inline = f" mark={hop.mark:#x}{inline}"
        if hop.flow:
            inline += f"  {flow_text(hop.flow)}"
        nesting = " " * min(hop.depth, _MAX_NESTING)
        yield f"{fields}{nesting}{printable(hop.function)}{result_text(hop)}{inline}"
        yield from (f"    {line}" for line in below)
