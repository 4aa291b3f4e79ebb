"""The words of a scapy-style expression."""

import re
from typing import NamedTuple

from pktrace.filter.syntax.source import STRING

_TOKEN = re.compile(
    rf"""(?P<string>{STRING})
    |(?P<address>(?:\d+(?:\.\d+)+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)(?:/\d+)?)
    |(?P<number>-?\d\w*)
    |(?P<name>[A-Za-z_]\w*)
    |(?P<symbol>[=!<>]=|&&|\|\||->|\S)""",
    re.VERBOSE,
)
_SYNONYMS = {"&&": "and", "||": "or", "!": "not", "->": "."}
_KEYWORDS = ("and", "or", "not", "in")


class ParseError(Exception):
    """Something wrong at one place in an expression."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


class Token(NamedTuple):
    kind: str  # string, address, number, name, symbol or end; the keywords are symbols
    text: str
    position: int


def tokenize(text: str) -> list[Token]:
    tokens = []
    for found in _TOKEN.finditer(text):
        kind, word = found.lastgroup or "", _SYNONYMS.get(found[0], found[0])
        if word.lower() in _KEYWORDS:
            kind, word = "symbol", word.lower()
        tokens.append(Token(kind, word, found.start()))
    return [*tokens, Token("end", "", len(text))]
