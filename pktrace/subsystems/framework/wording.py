"""Fills in the texts of causes, so that each command can be pasted into root's shell on the traced host.

Commands are separated by "; ". Each runs in the packet's namespace, unless it begins with `host: ` or with
`in WORD: `, where WORD is the word that holds a namespace's name. Every word that is filled in is quoted.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Callable, Optional

from pktrace.model import HOST, HostNamespace

# From a namespace's name to the words that enter it.
WayIn = Callable[[Optional[str]], Optional[Sequence[str]]]

_WORD = re.compile(r"\{(\w+)\}")
_ELSEWHERE = re.compile(r"(?:host|in (\w+)): ")
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


class Verbatim(str):
    """A word that is pktrace's own, and is not quoted."""


def quoted(word: object) -> str:
    """A control character, a quote or a backtick becomes an escape that the shell reads back."""
    text = str(word)
    if isinstance(word, Verbatim) or _PLAIN.fullmatch(text):
        return text
    if text.isprintable() and not {"'", "`"} & set(text):
        return f"'{text}'"
    escaped = (chr(b) if _PLAIN.fullmatch(chr(b)) else f"\\x{b:02x}" for b in text.encode(errors="replace"))
    return f"$'{''.join(escaped)}'"


@lru_cache(maxsize=1024)
def _pieces(template: str) -> list[str]:
    """Every other one is the name of a word."""
    return _WORD.split(template)


def _filled(template: str, words: Mapping[str, object], spell: Callable[[object], str]) -> str:
    if "{" not in template:
        return template
    pieces = _pieces(template).copy()
    pieces[1::2] = [spell(words[name]) for name in pieces[1::2]]
    return "".join(pieces)


def commands(template: str, words: Mapping[str, object], netns: str | None, way_in: WayIn) -> str | None:
    filled = []
    for command in template.split("; "):
        prefix: Sequence[str] | None = ()
        if not (elsewhere := _ELSEWHERE.match(command)):
            prefix = way_in(netns)
        elif elsewhere[1]:
            prefix = way_in(str(words[elsewhere[1]]))
        if prefix is not None:
            rest = _filled(command[elsewhere.end() if elsewhere else 0 :], words, quoted)
            filled.append(" ".join([*map(quoted, prefix), rest]))
    return "; ".join(filled) or None


def _said(word: object) -> str:
    return HOST if isinstance(word, HostNamespace) else str(word)


def sentence(template: str, words: Mapping[str, object], netns: str | None, way_in: WayIn) -> str:
    if "`" not in template:
        return _filled(template, words, _said)
    pieces = template.split("`")
    pieces[::2] = [_filled(piece, words, _said) for piece in pieces[::2]]
    pieces[1::2] = [
        commands(piece, words, netns, lambda name: way_in(name) or ()) or "" for piece in pieces[1::2]
    ]
    return "`".join(pieces)
