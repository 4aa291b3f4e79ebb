"""Reads a packet that is written as in scapy. The text is parsed, and never evaluated."""

from __future__ import annotations

import ast
import itertools
import warnings
from typing import Any, NamedTuple

from pktrace.errors import UsageError
from pktrace.filter.protocols import PROTOCOLS
from pktrace.filter.syntax.scapy_fields import import_scapy, load_layer
from pktrace.filter.syntax.source import error_at, plain_characters
from pktrace.filter.syntax.tokens import ParseError
from pktrace.filter.syntax.values import Domain, Value, suggestion, to_ranges, to_text

MAX_TEXT = 8192
MAX_BYTES = 65535
_MAX_LAYERS = 32
_EXAMPLE = 'IP(dst="10.0.2.2")/TCP(dport=80)'

_MODULES = {
    **{name: protocol.module for name, protocol in PROTOCOLS.items() if name != "ICMPv6"},
    **dict.fromkeys(("Raw", "Padding"), "scapy.packet"),
    **dict.fromkeys(("Pad1", "PadN", "RouterAlert"), "scapy.layers.inet6"),
}
# A message or an option is in the module of the layer that its name's prefix stands for.
_PREFIXES = {"ICMPv6": "IPv6", "IPv6ExtHdr": "IPv6", "IPOption": "IP", "DNS": "DNS", "SCTPChunk": "SCTP"}


class Layer(NamedTuple):
    name: str
    scapy_class: Any
    fields: dict[str, Any]  # only those that were given, each with one value

    def build(self) -> Any:
        return self.scapy_class(**self.fields)


def parse_packet(text: str) -> list[Layer]:
    """The layers, outermost first. Raises UsageError."""
    if len(text) > MAX_TEXT:
        raise UsageError(f'The packet has over {MAX_TEXT:,} characters. Write a long payload as "x" * 1000.')
    text = " ".join(plain_characters(text).split("\n")).strip()
    parser = _Parser(text)
    try:
        return parser.layers(parser.whole())
    except ParseError as error:
        raise error_at(text, error.position, str(error), "packet") from None


def _scapy_class(name: str) -> Any:
    related = next((_MODULES[layer] for start, layer in _PREFIXES.items() if name.startswith(start)), None)
    if not (module := _MODULES.get(name, related)):
        return None
    found = getattr(import_scapy(module), name, None)
    return found if isinstance(found, type) and hasattr(found, "fields_desc") else None


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._layers = self._repeated = 0

    def whole(self) -> ast.expr:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about unknown escapes in a string
                return ast.parse(self._text, mode="eval").body
        except SyntaxError as error:
            raise ParseError(
                max((error.offset or 1) - 1, 0), f"{error.msg}. Write it like {_EXAMPLE}."
            ) from None
        except (ValueError, RecursionError, MemoryError):
            raise ParseError(0, f"this cannot be read. Write it like {_EXAMPLE}.") from None

    def layers(self, node: ast.expr) -> list[Layer]:
        parts = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            parts.append(node.right)
            node = node.left
        return [self._layer(part) for part in (node, *reversed(parts))]

    def _at(self, node: ast.expr | ast.keyword) -> int:
        return len(self._text.encode()[: node.col_offset].decode())

    def _layer(self, node: ast.expr) -> Layer:
        self._layers += 1
        if self._layers > _MAX_LAYERS:
            raise ParseError(self._at(node), f"a packet has {_MAX_LAYERS} layers at most. Leave some out.")
        if isinstance(node, (ast.Constant, ast.BinOp)):
            return self._payload("Raw", node)
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            raise ParseError(self._at(node), f"expected a layer and its parentheses, as in {_EXAMPLE}.")
        name = node.func.id
        if not (scapy_class := _scapy_class(name)):
            known = [*_MODULES, "ICMPv6EchoRequest", "ICMPv6ND_NS", "DNSQR"]
            advice = suggestion(name, known, f"These can: {', '.join(known)}.")
            raise ParseError(self._at(node), f"{name[:40]} is not a layer that can be sent. {advice}")
        if name in ("Raw", "Padding") and len(node.args) == 1 and not node.keywords:
            return self._payload(name, node.args[0])
        if node.args:
            raise ParseError(self._at(node.args[0]), f"name the field, as in {_EXAMPLE}.")
        layer = Layer(name, scapy_class, {})
        for keyword in node.keywords:
            self._set_field(layer, keyword)
        return layer

    def _payload(self, name: str, node: ast.expr) -> Layer:
        load = self._literal(node)
        if not isinstance(load, (str, bytes)):
            raise ParseError(self._at(node), 'a payload is text or bytes, as in "hello" or b"\\x00" * 100.')
        return Layer(name, _scapy_class(name), {"load": load})

    def _set_field(self, layer: Layer, keyword: ast.keyword) -> None:
        name, known = keyword.arg or "**", [field.name for field in layer.scapy_class.fields_desc]
        if name not in known:
            advice = suggestion(name, known, f"It has {', '.join(known)}.")
            raise ParseError(self._at(keyword), f"{layer.name} has no field {name[:40]}. {advice}")
        if name in layer.fields:
            raise ParseError(self._at(keyword), f"{name} is given twice. Give it once.")
        value, position = self._literal(keyword.value), self._at(keyword.value)
        described = load_layer(layer.name)
        field = described and described.fields[name]
        if field and field.placements:
            value = _one_value(value, position, field.domain)
        layer.fields[name] = value

    def _literal(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant) and isinstance(node.value, (int, str, bytes)):
            return node.value
        if isinstance(node, (ast.List, ast.Tuple)):
            items = [self._literal(item) for item in node.elts]
            return items if isinstance(node, ast.List) else tuple(items)
        if isinstance(node, ast.Call):
            layer = self._layer(node)
            try:
                packet = layer.build()
                is_one = len(list(itertools.islice(packet, 2))) == 1
            except Exception as error:  # scapy's fields raise whatever their conversions do
                raise ParseError(self._at(node), f"scapy cannot build this: {error}.") from None
            if not is_one:
                raise ParseError(
                    self._at(node), "this stands for several packets or none. Give single values."
                )
            return packet
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            piece, times = (
                side.value if isinstance(side, ast.Constant) else None for side in (node.left, node.right)
            )
            if isinstance(piece, (str, bytes)) and isinstance(times, int):
                self._repeated += max(len(piece), 1) * times
                if self._repeated > MAX_BYTES:
                    raise ParseError(self._at(node), f"a packet has {MAX_BYTES:,} bytes at most. Use fewer.")
                return piece * times
        raise ParseError(
            self._at(node), 'expected a number, text in quotes, or a repetition such as "x" * 100.'
        )


def _one_value(value: object, position: int, domain: Domain) -> int | str:
    """In scapy a list, a range or a network stands for many packets."""
    many = ParseError(position, f"{domain.name} takes one number or text here, as a probe is one packet.")
    if not isinstance(value, (int, str)):
        raise many
    low, high = to_ranges(Value(position, value), domain)[0]
    if low != high:
        raise many
    return to_text(low, domain.format) if domain.format in ("ip", "ipv6", "mac") else low
