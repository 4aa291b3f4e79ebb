"""From the user's words to a filter tree (see tree.py). It needs neither root nor the traced kernel."""

from __future__ import annotations

import re

from pktrace.errors import UsageError
from pktrace.filter.needs import MAX_NAMESPACES, needs_of
from pktrace.filter.protocols import HeaderTable
from pktrace.filter.syntax.dialect import is_scapy_style
from pktrace.filter.syntax.source import clean, error_at, excerpt, plain_characters
from pktrace.filter.syntax.tokens import ParseError
from pktrace.filter.tree import Namespace, Node, SkbField, Tree, ViewText, all_of

_MARK = r"(0x[0-9a-f]{1,8}|[0-9]{1,10})"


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
    """The tree for all of these conditions together, or None if there are none. Raises UsageError."""
    table, tests = HeaderTable(), []
    if ifname is not None:
        tests.append(_device_test(ifname))
    for kind, name in (("netns", netns), ("container", container), ("pod", pod)):
        if name == "":
            raise UsageError(f"the {kind} to filter on is empty. Name one, or leave the option out.")
        if name is not None:
            tests.append(Namespace(kind, name))
    if text := clean(text or ""):
        test, table = _text_test(text)
        tests.append(test)
    if mark is not None:
        tests.append(_mark_test(str(mark)))
    if not tests and where_c is None:
        return None
    where_c = None if where_c is None else _c_condition(where_c)
    tree = Tree(test=all_of(tests) if tests else None, headers=table.headers, where_c=where_c)
    if len(needs_of(tree).namespaces) > MAX_NAMESPACES:
        raise UsageError(f"a filter can name {MAX_NAMESPACES} namespaces, containers and pods. Name fewer.")
    return tree


def _text_test(text: str) -> tuple[Node, HeaderTable]:
    try:
        return _in_either_language(text)
    except UsageError:
        from pktrace.filter.syntax import wireshark

        if (found := wireshark.translate(text)) is None:
            raise
    if found.filter:
        try:
            translated = _in_either_language(found.exact or found.filter)
        except UsageError as error:  # such as one that contradicts itself
            raise UsageError(f"{wireshark.refusal(text, found)}\nThat is a {error}") from None
        if found.exact:
            return translated
    raise UsageError(wireshark.refusal(text, found))


def _in_either_language(text: str) -> tuple[Node, HeaderTable]:
    table = HeaderTable()  # a new one, since a text that was refused may have added to its own
    try:
        if is_scapy_style(text):
            from pktrace.filter.syntax.expression import parse_expression

            return parse_expression(text, table), table
    except ParseError as error:
        raise error_at(text, error.position, str(error)) from None
    from pktrace.filter.syntax.pcap_syntax import parse_pcap

    return parse_pcap(text), table


def _device_test(name: str) -> Node:
    if not (name.isprintable() and re.fullmatch(rb"[^*\s/]{1,15}\*?|\*", name.encode())):
        raise UsageError(
            f"-i/--filter-ifname {excerpt(name)} is not a device's name, which has 1 to 15 characters. "
            "A * may end it, as in 'veth*'."
        )
    return ViewText("dev", [name])


def _mark_test(text: str) -> Node:
    found = re.fullmatch(f"{_MARK}(?:/{_MARK})?", text.strip().lower())
    parts = found.groups("0xffffffff") if found else ()
    numbers = [int(part, 16 if part.startswith("0x") else 10) for part in parts]
    if not numbers or max(numbers) >= 2**32:
        raise UsageError(
            f"--filter-mark {excerpt(text)} is not a 32-bit mark. Write it like 7 or 0xa00/0xf00."
        )
    value, mask = numbers
    if value & ~mask:
        raise UsageError(f"--filter-mark {text} can never match: the mark has bits that the mask takes away.")
    return SkbField("skb.mark", mask=mask if "/" in text else None, operator="==", values=[(value, value)])


def _c_condition(text: str) -> str:
    text = plain_characters(text).strip().rstrip(";")
    if not text or not text.replace("\n", "").isprintable():
        raise UsageError(f"--where-c {excerpt(text)} is not a C condition. Write it like 'skb->len > 1400'.")
    return text
