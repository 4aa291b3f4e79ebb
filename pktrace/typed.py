"""Typed values to JSON and back. What comes from a file or another host is checked here, once.

A value is a NamedTuple or a dataclass. Its annotations are evaluated, also on Python 3.9, so they say
`Optional` and `Union` rather than `|`; one that is recursive stands in quotes as a whole. A Union of such
classes is told apart by the class's name.
"""

from __future__ import annotations

import json
from functools import cache
from typing import Any, Callable, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")
Reader = Callable[[Any], Any]
_TAG = "class"


class Malformed(ValueError):
    """Input that pktrace cannot have written."""


def dumps(value: object, *, tagged: bool = False) -> bytes:
    """`tagged` writes the name of each class, which a value that holds a Union of classes needs."""
    return json.dumps(plain(value, tagged), separators=(",", ":")).encode()


def plain(value: Any, tagged: bool = False) -> Any:
    """The value as dicts and lists."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {key: plain(item, tagged) for key, item in value.items()}
    names = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None)
    if names is None:
        return [plain(item, tagged) for item in value]
    fields = {name: plain(getattr(value, name), tagged) for name in names}
    return {_TAG: type(value).__name__, **fields} if tagged else fields


def loads(kind: type[T], data: bytes) -> T:
    """Raises Malformed. Unknown fields are skipped, and missing ones take their defaults."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None
    return load(kind, content)


def load(kind: type[T], content: object) -> T:
    """As `loads`, from JSON that is parsed already."""
    try:
        value: T = _reader(kind)(content)  # type: ignore[arg-type]
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    return value


def _expect(content: Any, kind: type) -> Any:
    if type(content) is not kind:
        raise Malformed(f"{type(content).__name__} stands where {kind.__name__} belongs")
    return content


def _expect_one_of(content: Any, choices: tuple[Any, ...]) -> Any:
    if content not in choices or type(content) is not type(choices[0]):
        raise Malformed(f"a value is none of {', '.join(map(str, choices))}")
    return content


def _number(key: str) -> int:
    if not (key.isascii() and key.removeprefix("-").isdigit() and len(key) < 30):
        raise Malformed("a key is not a number")
    return int(key)


@cache
def _reader(kind: Any) -> Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda content: content
    if origin is Literal:
        return lambda content: _expect_one_of(content, arguments)
    if origin is Union:
        return _union_reader(arguments)
    if origin is dict:
        key, item = _number if arguments[0] is int else str, _reader(arguments[1])
        return lambda content: {key(name): item(each) for name, each in _expect(content, dict).items()}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        item = _reader(arguments[0])
        return lambda content: origin(map(item, _expect(content, list)))
    if origin is tuple:
        return lambda content: _read_row(arguments, content)
    if _is_class(kind):
        return lambda content: _read_class(kind, content)
    return lambda content: content if type(content) is kind else _expect(content, kind)


def _is_class(kind: Any) -> bool:
    return hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")


def _union_reader(options: tuple[Any, ...]) -> Reader:
    classes = {option.__name__: option for option in options if _is_class(option)}
    by_type = {get_origin(option) or option: option for option in options}

    def read(content: Any) -> Any:
        option = by_type.get(type(content)) or (by_type.get(tuple) if type(content) is list else None)
        if option is None and type(content) is dict:
            option = (
                next(iter(classes.values())) if len(classes) == 1 else classes.get(str(content.get(_TAG)))
            )
        if option is None:
            raise Malformed(f"{type(content).__name__} stands where it does not belong")
        return _reader(option)(content)

    return read


def _read_row(kinds: tuple[Any, ...], content: Any) -> tuple[Any, ...]:
    if len(_expect(content, list)) != len(kinds):
        raise Malformed(f"a list has {len(content)} items instead of {len(kinds)}")
    return tuple(_reader(kind)(item) for kind, item in zip(kinds, content))


@cache
def _field_types(kind: Any) -> tuple[Any, ...]:
    return tuple(get_type_hints(kind).values())


@cache
def _field_readers(kind: Any) -> dict[str, Reader]:
    """Made when the first value is read, so that a class can refer to itself."""
    return {name: _reader(hint) for name, hint in zip(kind.__annotations__, _field_types(kind))}


def _read_class(kind: Any, content: Any) -> Any:
    readers = _field_readers(kind)
    if type(content) is list:  # long tables leave out the fields' names
        if tuple(map(type, content)) == _field_types(kind):
            return kind(*content)
        content = dict(zip(readers, content))
    fields = {name: readers[name](item) for name, item in _expect(content, dict).items() if name in readers}
    try:
        return kind(**fields)
    except TypeError:
        raise Malformed(
            f"it lacks one of {', '.join(name for name in readers if name not in fields)}"
        ) from None
