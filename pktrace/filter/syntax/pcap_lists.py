"""Long pcap filters, compiled in pieces.

libpcap's optimizer takes cubic time: eight seconds for 500 hosts. So a long filter is cut at its `and`
and `or`, and the programs of the pieces are chained. If a cut separates a value from its qualifier,
libpcap reports a syntax error, and the filter is compiled whole.
"""

from __future__ import annotations

import re
from contextlib import suppress

from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf.classic import RET
from pktrace.filter.syntax.libpcap import PcapSyntaxError, compile_classic
from pktrace.filter.tree import ClassicCode

PIECE = 24  # terms

_JOINER = r"(?<![\w.\\-])(?:and|or)(?![\w.-])|&&|\|\|"
_NOT = r"(?:not\b|!)\s*"
_QUALIFIERS = r"(?:(?:ether|ip6?|r?arp|tcp|udp|sctp|src|dst|host|net|port|portrange)\s+)+"
_WHOLE_TERM = r"(?:ip6?|r?arp|tcp|udp|sctp|icmp6?|igmp|esp|ah|inbound|outbound|broadcast|multicast)$"
_VALUE = rf"(?:{_NOT})*(?!{_WHOLE_TERM})[\w.:/-]+"
# These move the offsets of all that follows them, and `src or dst` is one qualifier.
_UNCUTTABLE = r"\b(vlan|mpls|pppoes|geneve|vxlan|(src|dst)\s*(and|or|&&|\|\|)\s*(src|dst))\b"


def count_terms(text: str) -> int:
    return 1 + len(re.findall(_JOINER, text))


def compile_in_pieces(text: str) -> ClassicCode:
    if count_terms(text) > PIECE and not re.search(_UNCUTTABLE, text):
        with suppress(PcapSyntaxError):
            return _compile(text, "")
    return compile_classic(text)


def _operands(text: str) -> list[tuple[str, str]]:
    """The operands outside any parentheses, each after the word that joins it on."""
    operands, joiner, start, depth = [], "", 0, 0
    for found in re.finditer(f"[()]|{_JOINER}", text):
        if found[0] in "()":
            depth += 1 if found[0] == "(" else -1
        elif not depth:
            operands.append((joiner, text[start : found.start()].strip()))
            joiner, start = "and" if found[0] in ("and", "&&") else "or", found.end()
    return [*operands, (joiner, text[start:].strip())]


def _spelled_out(operands: list[tuple[str, str]], qualifiers: str) -> list[tuple[str, str]]:
    """`host a or b` as `host a or host b`."""
    result = []
    for joiner, operand in operands:
        if re.fullmatch(_VALUE, operand):
            operand = qualifiers + operand
        else:
            qualified = re.fullmatch(f"(?:{_NOT})*({_QUALIFIERS}){_VALUE}", operand)
            qualifiers = qualified[1] if qualified else ""
        result.append((joiner, operand))
    return result


def _compile(text: str, qualifiers: str) -> ClassicCode:
    pieces: list[tuple[str, list[str]]] = []
    room = 0
    for joiner, operand in _spelled_out(_operands(text), qualifiers):
        room -= count_terms(operand)
        if room >= 0 and joiner == pieces[-1][0]:
            pieces[-1][1].append(operand)
        else:
            pieces.append((joiner, [operand]))
            room = PIECE - count_terms(operand)
    # `and` and `or` bind alike, from the left.
    program: ClassicCode = []
    for joiner, operands in pieces:
        piece = _compile_piece(f" {joiner} ".join(operands))
        for index, (opcode, _, _, result) in enumerate(program):
            if opcode == RET and bool(result) == (joiner == "and"):
                program[index] = (ebpf.JMP | ebpf.JA, 0, 0, len(program) - index - 1)
        program += piece
    return program


def _compile_piece(text: str) -> ClassicCode:
    group = re.fullmatch(rf"({_NOT})?({_QUALIFIERS})?\((.*)\)", text)
    if count_terms(text) <= PIECE or not group:
        return compile_classic(text)
    program = _compile(group[3], group[2] or "")
    if group[1]:  # `not` swaps the results
        return [(RET, 0, 0, int(not each[3])) if each[0] == RET else each for each in program]
    return program
