"""Opens a BPF object with the system's libbpf, which makes its maps and relocates it for this kernel.

libbpf loads no program for real. Just before it would, each is taken as a template, and a stub is left in
its place. That lets one program be loaded many times, and with attach types that this libbpf has never
heard of.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Collection, Iterator, Mapping
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p
from typing import Any, Callable

from pktrace.errors import CannotTrace
from pktrace.kernel.bpf import Code

LIBRARY = "libbpf.so.1"
OLDEST = (1, 1)
INSTALL = f"Install it: `apt install libbpf1` or `dnf install libbpf`. {CannotTrace.ONE_FILE}"
_SOCKET_FILTER = 1
_STUB = struct.pack("<QQ", 0xB7, 0x95)  # return 0
_WARNING = 0

_Print = CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)
_Prepare = CFUNCTYPE(c_int, c_void_p, c_void_p, c_long)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "libbpf_set_print": (c_void_p, _Print),
    "libbpf_register_prog_handler": (c_int, c_char_p, c_int, c_int, c_char_p),
    "bpf_object__open_mem": (c_void_p, c_char_p, c_size_t, c_char_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__btf": (c_void_p, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_object__next_map": (c_void_p, c_void_p, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_int),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__insns": (c_void_p, c_void_p),
    "bpf_program__insn_cnt": (c_size_t, c_void_p),
    "bpf_program__set_insns": (c_int, c_void_p, c_char_p, c_size_t),
    "btf__fd": (c_int, c_void_p),
    "btf__raw_data": (c_void_p, c_void_p, c_void_p),
}

# libbpf's callbacks belong to the process, and say nothing of which object they are about.
_warnings: list[str] = []
_taken: dict[str, Code] = {}


class _LoadOptions(ctypes.Structure):
    """The start of struct bpf_prog_load_opts."""

    _fields_ = (
        ("size", c_size_t),
        ("attempts", c_int),
        ("attach_type", c_int),
        ("btf_fd", c_uint),
        ("unused", c_uint * 6),
        ("fd_array", c_void_p),
        ("functions", c_void_p),
        ("function_count", c_uint),
        ("function_size", c_uint),
        ("lines", c_void_p),
        ("line_count", c_uint),
    )


def _keep_warning(level: int, template: bytes, arguments: int) -> int:
    if level == _WARNING:
        text = ctypes.create_string_buffer(512)
        ctypes.CDLL(None).vsnprintf(text, c_size_t(len(text)), template, c_void_p(arguments))
        _warnings.append(text.value.decode(errors="replace").strip())
    return 0


def _take_template(program: int, load_options: int, _cookie: int) -> int:
    library, options = _library(), _LoadOptions.from_address(load_options)
    size = 8 * library.bpf_program__insn_cnt(program)
    functions = ctypes.string_at(options.functions, 8 * options.function_count)
    _taken[library.bpf_program__name(program).decode()] = Code(
        ctypes.string_at(library.bpf_program__insns(program), size),
        options.btf_fd,
        tuple(struct.iter_unpack("<II", functions)),
    )
    options.function_count = options.line_count = 0
    return int(library.bpf_program__set_insns(program, _STUB, len(_STUB) // 8))


_PRINT, _PREPARE = _Print(_keep_warning), _Prepare(_take_template)


def version() -> tuple[int, int]:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        try:
            ctypes.CDLL("libbpf.so.0")
        except OSError:
            raise CannotTrace(f"libbpf is not installed ({LIBRARY} was not found). {INSTALL}") from None
        return (0, 0)
    return library.libbpf_major_version(), library.libbpf_minor_version()


def require() -> tuple[int, int]:
    found = version()
    if found < OLDEST:
        raise CannotTrace(
            f"This host's libbpf is {found[0]}.{found[1] if found[0] else 'x'}, and pktrace needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later. Install a newer one, or point LD_LIBRARY_PATH at one. "
            f"{CannotTrace.ONE_FILE}"
        )
    return found


@functools.cache
def _library() -> ctypes.CDLL:
    require()
    library = ctypes.CDLL(LIBRARY, use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    library.libbpf_set_print(_PRINT)
    handler = struct.pack("<5Q", 40, 0, 0, ctypes.cast(_PREPARE, c_void_p).value, 0)
    library.libbpf_register_prog_handler(b"template", _SOCKET_FILTER, 0, handler)
    return library


class Object:
    """The maps of a BPF object, alive in the kernel, and its programs as `templates`."""

    def __init__(
        self,
        image: bytes,
        sizes: Mapping[str, int],
        kernel_btf: str | None = None,
        unused: Collection[str] = (),
    ) -> None:
        """The `unused` programs are not relocated."""
        self._library = library = _library()
        _warnings.clear()
        _taken.clear()
        path = ctypes.create_string_buffer(os.fsencode(kernel_btf)) if kernel_btf else None
        name = ctypes.create_string_buffer(b"pktrace")
        options = struct.pack("<QQ32xQ", 56, ctypes.addressof(name), ctypes.addressof(path) if path else 0)
        self._handle = library.bpf_object__open_mem(image, len(image), options)
        if not self._handle:
            raise OSError(ctypes.get_errno(), " ".join(_warnings[-3:]))
        for map_name, entries in sizes.items():
            library.bpf_map__set_max_entries(self._map(map_name), entries)
        for program in self._each(library.bpf_object__next_program):
            if library.bpf_program__name(program).decode() in unused:
                library.bpf_program__set_autoload(program, False)
        if error := library.bpf_object__load(self._handle):
            self.close()
            raise OSError(-error, " ".join(_warnings[:3]) or os.strerror(-error))
        self.templates = dict(_taken)

    def _each(self, following: Callable[[int, int | None], int | None]) -> Iterator[int]:
        found = None
        while found := following(self._handle, found):
            yield found

    def map_fds(self) -> list[int]:
        """Of all maps, in an order that only the image decides."""
        return [*map(self._library.bpf_map__fd, self._each(self._library.bpf_object__next_map))]

    def btf_fd(self) -> int:
        return int(self._library.btf__fd(self._library.bpf_object__btf(self._handle)))

    def _map(self, name: str) -> int:
        return int(self._library.bpf_object__find_map_by_name(self._handle, name.encode()))

    def map_fd(self, name: str) -> int:
        return int(self._library.bpf_map__fd(self._map(name)))

    def btf_data(self) -> bytes:
        size = c_uint()
        data = self._library.btf__raw_data(self._library.bpf_object__btf(self._handle), ctypes.byref(size))
        return ctypes.string_at(data, size.value)

    def close(self) -> None:
        if self._handle:
            self._library.bpf_object__close(self._handle)
            self._handle = None
