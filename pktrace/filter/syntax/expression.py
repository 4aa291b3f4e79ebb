"""A parser for scapy-style expressions. They look like Python, and are never evaluated.

or         = and {"or" and}
and        = not {"and" not}
not        = {"not"} ("(" or ")" | template | comparison | presence | pcap(STRING))
template   = LAYER ["(" FIELD "=" values, ... ")"] {"/" ...}
comparison = [value OPERATOR] subject ["&" value] [OPERATOR values]
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from pktrace.errors import UsageError
from pktrace.filter import tree
from pktrace.filter.ebpf.locate import MAX_HEADERS
from pktrace.filter.protocols import PROTOCOLS, HeaderTable, protocol_of
from pktrace.filter.syntax import conditions
from pktrace.filter.syntax.conditions import Comparison, PlacedLayer
from pktrace.filter.syntax.pcap_syntax import parse_pcap
from pktrace.filter.syntax.scapy_fields import icmpv6_messages, load_layer
from pktrace.filter.syntax.tokens import ParseError, Token, tokenize
from pktrace.filter.syntax.values import Value, suggestion
from pktrace.filter.tree import Node

MAX_VALUES = 4096

_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_DIRECTIONS = {"inbound": 0, "outbound": 1}
_PCAP_WORDS = "host net port portrange src dst proto ether vlan less greater ip ip6 arp tcp udp icmp icmp6"
_PCAP_ADVICE = 'Inside a scapy-style expression, write pcap syntax as pcap("tcp port 80").'
_Item = TypeVar("_Item")


class _Subject(NamedTuple):
    test: Callable[[Comparison], Node]
    mask: Value | None = None
    is_name: bool = False  # dev, comm and the like, which cannot stand without a comparison


def parse_expression(text: str, table: HeaderTable) -> Node:
    """Adds the headers that the expression names to `table`. Raises ParseError."""
    return _Parser(tokenize(text), table).whole()


class _Parser:
    def __init__(self, tokens: list[Token], table: HeaderTable) -> None:
        self._tokens, self._table = tokens, table
        self._index = self._values = 0

    def whole(self) -> Node:
        node = self._or()
        if self._peek().kind != "end":
            raise self._unexpected("'and', 'or' or the end")
        return node

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._index + ahead, len(self._tokens) - 1)]

    def _take(self) -> Token:
        self._index += 1
        return self._peek(-1)

    def _accept(self, *words: str) -> bool:
        found = all(self._peek(ahead).text == word for ahead, word in enumerate(words))
        self._index += found * len(words)
        return found

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._unexpected(f"'{word}'")

    def _name(self, what: str) -> Token:
        if self._peek().kind != "name":
            raise self._unexpected(what)
        return self._take()

    def _unexpected(self, wanted: str) -> ParseError:
        token = self._peek()
        advice = {
            "=": " To compare, write ==.",
            "|": " To join conditions, write 'or'.",
            "&": " To join conditions, write 'and'.",
            "-": " Put a name that has a hyphen in quotes.",
            **dict.fromkeys("\"'", " This quote is not closed."),
            **dict.fromkeys(_PCAP_WORDS.split(), f" {_PCAP_ADVICE}"),
        }
        found = "the filter ends" if token.kind == "end" else f"found {token.text[:40]}"
        return ParseError(token.position, f"expected {wanted}, but {found}.{advice.get(token.text, '')}")

    def _separated(self, item: Callable[[], _Item], closing: str) -> list[_Item]:
        items = []
        while not self._accept(closing):
            items.append(item())
            if not self._accept(",") and self._peek().text != closing:
                raise self._unexpected(f"',' or '{closing}'")
        return items

    def _joined(self, item: Callable[[], Node], word: str) -> list[Node]:
        nodes = [item()]
        while self._accept(word):
            nodes.append(item())
        return nodes

    def _or(self) -> Node:
        return tree.any_of(self._joined(lambda: tree.all_of(self._joined(self._not, "and")), "or"))

    def _not(self) -> Node:
        negated = False
        while self._accept("not"):
            negated = not negated
        node = self._condition()
        return tree.negation(node) if negated else node

    def _condition(self) -> Node:
        token = self._peek()
        if token.text == "(" and not self._parentheses_hold_subject():
            self._take()
            node = self._or()
            self._expect(")")
            return node
        if self._accept("pcap", "("):
            return self._pcap()
        if self._accept("pkt", ".", "haslayer", "("):
            node = conditions.presence(self._layer())
            self._expect(")")
            return node
        if token.text in _DIRECTIONS:
            outbound = _DIRECTIONS[self._take().text]
            return tree.ViewNumber("outbound", mask=1, ranges=[(outbound, outbound)])
        if token.kind in ("number", "string", "address"):
            return self._value_first()
        if protocol_of(token.text) and self._peek(1).text != ".":
            return self._template()
        return self._compared(self._subject())

    def _parentheses_hold_subject(self) -> bool:
        """As in `(TCP.flags & 2) != 0`."""
        depth = ahead = 1
        while depth and self._peek(ahead).kind != "end":
            depth += {"(": 1, ")": -1}.get(self._peek(ahead).text, 0)
            ahead += 1
        following = self._peek(ahead).text
        return following in _MIRRORED or following in ("in", "not")

    def _pcap(self) -> Node:
        if self._peek().kind != "string" or not self._peek().text[1:-1].strip():
            raise self._unexpected("a pcap filter in quotes")
        token = self._take()
        self._expect(")")
        self._count_value(token)
        try:
            return parse_pcap(token.text[1:-1])
        except UsageError as error:
            raise ParseError(token.position, str(error).removeprefix("bad filter ")) from None

    # Layers

    def _layer(self, outer: PlacedLayer | None = None, *, any_port: bool = False) -> PlacedLayer:
        token = self._take() if self._peek().kind == "string" else self._name("a layer such as TCP")
        name = token.text.strip("\"'")
        layer, protocol = load_layer(name), protocol_of(name)
        if not layer or not protocol:
            known = [*PROTOCOLS, *(icmpv6_messages() if protocol else ())]
            advice = suggestion(name, known, f"These can: {', '.join(PROTOCOLS)}.")
            raise ParseError(token.position, f"{name[:40]} is not a layer that the kernel can test. {advice}")
        if outer is None:
            header = self._table.outermost(protocol)
        elif (found := self._table.inside(outer.header, protocol, any_port=any_port)) is not None:
            header = found
        else:
            problem = f"{name} cannot be looked for inside {outer.name}. Name the layers from the outside in."
            raise ParseError(token.position, problem)
        if len(self._table.headers) > MAX_HEADERS:
            raise ParseError(
                token.position, f"a filter can look for {MAX_HEADERS} headers at most. Name fewer."
            )
        return PlacedLayer(name, layer, header)

    def _template(self) -> Node:
        self._count_value(self._peek())
        placed = self._layer()
        if self._accept("in", "pkt"):
            return conditions.presence(placed)
        if self._accept("not", "in", "pkt"):
            return tree.negation(conditions.presence(placed))
        if self._peek().text not in ("(", "/"):
            # A bare `UDP` is valid pcap syntax too, where it matches later fragments.
            return conditions.presence(placed, fragments=True)
        tests: list[Node] = []
        while True:
            given = self._separated(partial(self._argument, placed), ")") if self._accept("(") else []
            tests += [test for _, test in given]
            if not self._accept("/"):
                return tree.all_of(tests if given else [*tests, conditions.presence(placed)])
            placed = self._layer(placed, any_port=any(name in ("sport", "dport") for name, _ in given))

    def _argument(self, placed: PlacedLayer) -> tuple[str, Node]:
        name = self._name(f"a field of {placed.name}")
        conditions.find_field(placed, name)
        if not self._accept("="):
            raise ParseError(self._peek().position, f"expected '=', as in {placed.name}({name.text}=...).")
        return name.text, conditions.field_test(placed, name, Comparison("==", self._values_given()))

    # Comparisons

    def _subject(self) -> _Subject:
        if self._accept("("):
            subject = self._subject()
            self._expect(")")
        else:
            subject = self._plain_subject()
        if not subject.mask and self._accept("&"):
            return subject._replace(mask=self._value())
        return subject

    def _plain_subject(self) -> _Subject:
        token, following = self._peek(), self._peek(1).text
        if self._accept("skb", "."):
            return _Subject(partial(conditions.skb_test, self._skb_path()))
        if self._accept("len", "(", "pkt", ")") or (token.text in conditions.METADATA and self._take()):
            return _Subject(
                partial(conditions.metadata_test, token), is_name=token.text not in conditions.NUMBERS
            )
        if self._accept("pkt", "["):
            placed = self._layer()
            self._expect("]")
        elif token.text == "pkt":
            raise ParseError(token.position, "name the layer, as in pkt[TCP].dport or pkt.haslayer(TCP).")
        elif token.kind == "name" and following in (".", "(", "/", "in"):
            placed = self._layer()
        elif token.kind == "name" and token.text not in _PCAP_WORDS.split():
            known = [*PROTOCOLS, *conditions.METADATA, *_DIRECTIONS]
            advice = suggestion(token.text, known, "A field goes after its layer, as in TCP.dport.")
            raise ParseError(token.position, f"{token.text[:40]} is not a layer or a known name. {advice}")
        else:
            raise self._unexpected("a condition such as TCP.dport == 80")
        self._expect(".")
        name = self._name(f"a field of {placed.name}")
        if conditions.find_field(placed, name).domain.format == "flags" and self._accept("."):
            flag = self._name("a flag")
            return _Subject(partial(conditions.flag_test, placed, name, Value(flag.position, flag.text)))
        return _Subject(partial(conditions.field_test, placed, name))

    def _skb_path(self) -> str:
        path = "skb." + self._name("a field of struct sk_buff").text
        while self._peek().text in (".", "["):
            if self._take().text == ".":
                path += "." + self._name("a field").text
            elif self._peek().kind == "number":
                path += f"[{self._literal()}]"
                self._expect("]")
            else:
                raise self._unexpected("an index")
        return path

    def _compared(self, subject: _Subject) -> Node:
        token = self._peek()
        if self._accept("in") or self._accept("not", "in"):
            operator, values = "==" if token.text == "in" else "!=", self._values_given(members=True)
        elif token.text in _MIRRORED:
            operator = self._take().text
            values = self._values_given() if operator in ("==", "!=") else [self._value()]
        elif subject.is_name or token.text == "=":
            raise self._unexpected("==, != or in")
        else:
            self._count_value(token)
            operator, values = "!=", [Value(token.position, 0)]
        return subject.test(Comparison(operator, values, subject.mask))

    def _value_first(self) -> Node:
        """`80 == TCP.dport`, `1024 <= TCP.dport < 2048` or `"S" in TCP.flags`."""
        value = self._value()
        if self._peek().text in ("in", "not"):
            operator = "!=" if self._accept("not") else "=="
            self._expect("in")
            subject = self._subject()
            if subject.mask or subject.is_name or self._peek(-1).text != "flags":
                raise ParseError(value.position, 'only a flag can be in a field, as in "S" in TCP.flags.')
            return subject.test(Comparison(operator, [value], value))
        if self._peek().text not in _MIRRORED:
            raise self._unexpected("a comparison")
        operator = _MIRRORED[self._take().text]
        subject = self._subject()
        test = subject.test(Comparison(operator, [value], subject.mask))
        return tree.all_of([test, self._compared(subject)]) if self._peek().text in _MIRRORED else test

    # Values

    def _values_given(self, *, members: bool = False) -> list[Value]:
        """After `in`, a tuple lists its members, as in Python. Elsewhere it is a range, as in scapy."""
        opening = self._peek()
        closing = {"[": "]", "{": "}", "(": ")" if members else None}.get(opening.text)
        if not closing:
            return [self._value_or_range()]
        self._take()
        values = self._separated(self._value_or_range, closing)
        if not values:
            raise ParseError(opening.position, "this list is empty, so nothing could match. Give a value.")
        return values

    def _value_or_range(self) -> Value:
        position, is_python_range = self._peek().position, self._accept("range", "(")
        if not is_python_range and not self._accept("("):
            return self._value()
        ends = [value.first for value in self._separated(self._value, ")")]
        if len(ends) != 2:
            raise ParseError(position, "a range has two ends, as in (5000, 5010). Write a list as [1, 2, 3].")
        if not is_python_range:
            return Value(position, *ends)
        if not isinstance(ends[1], int):
            raise ParseError(position, "range() takes numbers.")
        return Value(position, ends[0], ends[1] - 1)

    def _value(self) -> Value:
        self._count_value(self._peek())
        return Value(self._peek().position, self._literal())

    def _literal(self) -> int | str:
        token = self._peek()
        if token.kind == "name" and self._peek(1).text in (".", "[", "("):
            raise ParseError(
                token.position, "a field can only be compared with a constant. Put text in quotes."
            )
        if token.kind in ("symbol", "end"):
            raise self._unexpected("a value")
        self._take()
        if token.kind != "number":
            constants: dict[str, int | str] = {"True": 1, "False": 0, "None": 0, "NULL": 0}
            return token.text[1:-1] if token.kind == "string" else constants.get(token.text, token.text)
        if not re.fullmatch(
            r"-?(0|[1-9]\d{0,38}|0x[\da-f]{1,32}|0o[0-7]{1,43}|0b[01]{1,128})", token.text.lower()
        ):
            raise ParseError(
                token.position, "this is not a number. Write it like 80 or 0x50, and text in quotes."
            )
        return int(token.text, 0)

    def _count_value(self, token: Token) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            problem = f"a filter can hold {MAX_VALUES:,} values at most. Use networks and ranges."
            raise ParseError(token.position, problem)
