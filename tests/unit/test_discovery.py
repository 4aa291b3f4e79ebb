"""Which functions take an skb, where they are, and the cache that remembers it."""

import json
import os
import random

import pytest

from pktrace.collect.discover import cache as cache_files
from pktrace.collect.discover import discovery
from pktrace.collect.discover.catalogue import Catalogue
from pktrace.collect.discover.discovery import Signatures, locate
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import host, machines, symbols
from pktrace.kernel.btf import FUNC, STRUCT, Btf
from pktrace.kernel.symbols import Symbol, find_functions
from tests.unit.small_kernel import small_kernel

# By the x86-64 calling convention: slots, position, reach, other, result, and whether a trampoline fits.
SIGNATURES = {
    "plain": (1, 0, "skb", None, "s32", True),
    "constant": (2, 1, "skb", None, "bool", True),
    "constant_pointer": (1, 0, "skb", None, "u16", True),
    "indirect": (1, 0, "skb **", None, "enum state", True),
    "carried": (3, 2, "nft_pktinfo", None, "void", True),
    "carried_and_direct": (2, 1, "skb", None, "void", True),
    "two": (3, 1, "skb", 2, "pointer", True),
    "far_apart": (7, 0, "skb", None, "void", True),
    "after_small": (2, 1, "skb", None, "s64", True),
    "after_pair": (3, 2, "skb", None, "void", True),
    "after_large": (1, 0, "skb", None, "void", False),
    "gives_pair": (1, 0, "skb", None, "void", False),
    "gives_large": (2, 1, "skb", None, "void", False),
    "variable": (2, 0, "skb", None, "void", False),
    "many": (13, 12, "skb", None, "void", False),
    "__traceiter_kfree_skb": (2, 1, "skb", None, "void", True),
}
TEXT = 0xFFFFFFFF81000000
ENDBR, NOP, PUSH = b"\xf3\x0f\x1e\xfa", b"\x0f\x1f\x44\x00\x00", b"\x55"
VMLINUX = {"vmlinux": ""}
CACHE_FILE = "functions"


def no_memory(_address):
    return bytes(16)


def skb_functions():
    return list(Signatures(Btf(small_kernel()), "vmlinux").skb_functions())


@pytest.fixture
def lists(tmp_path, monkeypatch):
    """ftrace's list and kallsyms, neither of which exists yet."""
    monkeypatch.setattr(symbols, "FTRACE_LISTS", (str(tmp_path / "ftrace"),))
    monkeypatch.setattr(symbols, "KALLSYMS", str(tmp_path / "kallsyms"))
    return tmp_path / "ftrace", tmp_path / "kallsyms"


def write_list(path, *names):
    path.write_text("".join(f"{TEXT + 16 * at:x} {name}\n" for at, name in enumerate(names)))


def test_every_way_to_an_skb_is_found_and_nothing_else():
    assert {function.name: function[3:9] for function in skb_functions()} == SIGNATURES


@pytest.mark.parametrize("columns", [2, 3])
def test_a_long_list_yields_the_wanted_functions_and_their_whole_clones(tmp_path, columns):
    rng = random.Random(columns)
    wanted = {f"function_{number}" for number in range(0, 900, 3)}
    clones = [".isra.0", ".constprop.0.isra.0", ".llvm.1234567"]
    pieces = [".cold", ".part.0", ".isra.0.cold", ".part.0.constprop.0", "_more"]
    lines, expected = [], []
    for at in range(12_000):
        name = rng.choice(["", "", "", "__pfx_"]) + f"function_{rng.randrange(900)}"
        suffix = rng.choice([""] * 12 + clones + pieces)
        module = rng.choice(["veth", "nf_tables"]) if at > 7000 else ""
        kind = rng.choice("tTWdbr") if columns == 3 else "t"
        if columns == 3:
            lines.append(f"{TEXT + at:016x} {kind} {name}{suffix}" + f"\t[{module}]" * bool(module))
        else:
            lines.append(f"{TEXT + at:016x} {name}{suffix}" + f" [{module}]" * bool(module))
        if name in wanted and suffix not in pieces and kind in "tTW":
            expected.append(((module or "vmlinux", name), TEXT + at, suffix[1:].encode()))
    (tmp_path / "list").write_text("\n".join(lines) + "\n")
    assert list(symbols._scan(tmp_path / "list", {name.encode() for name in wanted}, columns)) == expected


def test_a_name_with_a_space_hides_no_other_function(lists):
    write_list(lists[0], "odd name", "plain", "two.isra.0", "renamed.llvm.17", "last")
    assert find_functions({"plain", "two", "renamed"}, no_memory) == {
        ("vmlinux", "plain"): [Symbol(TEXT + 16, False)],
        ("vmlinux", "two"): [Symbol(TEXT + 32, True, is_renamed=True)],
        ("vmlinux", "renamed"): [Symbol(TEXT + 48, False, is_renamed=True)],
    }


def test_ftraces_address_is_moved_back_over_an_endbr(lists):
    write_list(lists[0], "plain", "two")
    found = find_functions(
        {"plain", "two"}, lambda address: ENDBR + NOP if address == TEXT + 12 else bytes(16)
    )
    assert [symbol.address for (symbol,) in found.values()] == [TEXT, TEXT + 12]


def test_without_ftraces_list_the_code_says_what_is_traceable(lists):
    write_list(lists[1], "T a", "t b", "t c", "t d")
    code = dict(zip(range(TEXT, TEXT + 64, 16), (NOP, ENDBR + NOP, PUSH, ENDBR + PUSH)))
    found = find_functions(set("abcd"), code.get)
    assert [symbol.traceable for (symbol,) in found.values()] == [True, True, False, False]


@pytest.mark.parametrize(
    ("version", "restriction", "advice"),
    [
        ((6, 1), "2", {"kptr_restrict=1"}),
        ((6, 5), "2", {"kptr_restrict=1", "tracefs"}),
        ((6, 1), "1", {"CAP_SYSLOG"}),
    ],
)
def test_hidden_addresses_get_only_advice_that_helps(lists, monkeypatch, version, restriction, advice):
    lists[1].write_text("0000000000000000 T plain\n")
    monkeypatch.setattr(symbols, "kernel_version", lambda: version)
    monkeypatch.setattr(symbols, "read_text", lambda _: restriction)
    with pytest.raises(CannotTrace) as raised:
        find_functions({"plain"}, no_memory)
    assert {
        word for word in ("kptr_restrict=1", "tracefs", "CAP_SYSLOG") if word in str(raised.value)
    } == advice


def test_on_arm64_a_function_begins_before_ftraces_address_and_large_structs_go_by_pointer(
    lists, monkeypatch
):
    for module in (symbols, discovery):
        monkeypatch.setattr(module, "HERE", machines.ARM64)
    write_list(lists[0], "plain", "two")
    bti = (0xD503245F).to_bytes(4, "little")
    found = find_functions({"plain", "two"}, lambda address: bti if address == TEXT + 8 else bytes(16))
    assert [symbol.address for (symbol,) in found.values()] == [TEXT - 4, TEXT + 8]
    positions = {function.name: function.position for function in skb_functions()}
    assert (positions["after_large"], positions["gives_large"]) == (1, 0)


def test_each_function_has_symbols_or_a_reason(lists):
    write_list(lists[0], "plain", "two", "two", "carried.isra.0", "constant [veth]", "__traceiter_kfree_skb")
    located = {function.name: function for function in locate(skb_functions(), no_memory)}
    usable = {name: (len(f.symbols), f.fits_trampoline) for name, f in located.items() if not f.obstacle}
    assert usable == {"plain": (1, True), "two": (2, False), "carried": (1, False)}
    assert all(bool(function.symbols) != bool(function.obstacle) for function in located.values())
    assert "tracepoint" in located["__traceiter_kfree_skb"].obstacle


class Cache:
    """A warm cache, on a kernel whose functions have since moved, so that a read of it shows."""

    def __init__(self, folder, ftrace):
        self.folder, self.file, self.boot = folder, folder / CACHE_FILE, "first"
        self.ftrace = ftrace

    def functions(self, modules=VMLINUX, use=True):
        entries = Catalogue(Btf(small_kernel()), no_memory, use).entries(modules)
        return [function for entry in entries for function in entry.functions]

    def is_used(self, *arguments, **options):
        (plain,) = (
            function for function in self.functions(*arguments, **options) if function.name == "plain"
        )
        return plain.symbols[0].address == TEXT


@pytest.fixture
def cache(lists, tmp_path, monkeypatch):
    made = Cache(tmp_path / "cache", lists[0])
    monkeypatch.setattr(cache_files, "FOLDER", str(made.folder))
    monkeypatch.setattr(host, "read_text", lambda _path: made.boot)
    write_list(made.ftrace, "plain")
    made.first = made.functions()
    write_list(made.ftrace, "other", "plain")
    return made


def test_the_cache_gives_back_what_was_found_and_is_private(cache):
    assert json.dumps(cache.functions()) == json.dumps(cache.first)
    assert cache.is_used()
    assert os.listdir(cache.folder) == [CACHE_FILE]
    assert [path.stat().st_mode & 0o077 for path in (cache.folder, cache.file)] == [0, 0]


def test_the_cache_can_be_declined(cache):
    assert not cache.is_used(use=False)
    assert cache.is_used()


def test_the_cache_of_another_boot_is_not_used(cache):
    cache.boot = "second"
    assert not cache.is_used()


def test_a_module_that_was_loaded_anew_is_searched_anew(cache):
    assert not cache.is_used({"vmlinux": "another address"})


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_a_folder_that_others_can_write_is_neither_read_nor_written(cache, mode):
    before = cache.file.read_bytes()
    cache.folder.chmod(mode)
    assert not cache.is_used()
    assert cache.file.read_bytes() == before


def test_another_users_folder_is_not_read(cache, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: cache.folder.stat().st_uid + 1)
    assert not cache.is_used()


@pytest.mark.parametrize("part", ["folder", "file"])
def test_a_symbolic_link_is_not_followed(cache, tmp_path, part):
    path = getattr(cache, part)
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert not cache.is_used()


@pytest.mark.parametrize("size", [0, 5, 40, -1])
def test_a_cache_that_is_cut_short_is_replaced(cache, size):
    cache.file.write_bytes(cache.file.read_bytes()[:size])
    assert not cache.is_used()
    assert list(json.loads(cache_files.read(CACHE_FILE))[1]) == ["vmlinux"]


@pytest.mark.parametrize(
    "content", [b"\xff\0", b"[]", b"null", b'{"vmlinux": 1}', b'{"vmlinux": ["", [[1]]]}']
)
def test_a_cache_of_nonsense_is_replaced(cache, content):
    cache_files.write(CACHE_FILE, content)
    assert not cache.is_used()
    assert list(json.loads(cache_files.read(CACHE_FILE))[1]) == ["vmlinux"]


def test_types_are_the_same_through_a_cached_index(cache):
    def answers(btf):
        found = [btf.find("sk_buff", STRUCT), btf.find("absent", STRUCT), btf.find("two", FUNC)]
        return found, list(Signatures(btf, "vmlinux").skb_functions())

    assert cache_files.read_index() is None
    expected = answers(cold := Btf(small_kernel()))
    cache_files.write_index(cold)
    assert cache_files.read_index() == cold.index
    assert answers(Btf(small_kernel(), index=cache_files.read_index())) == expected


def test_a_function_without_an_skb_can_be_asked_for_by_name(cache):
    found = Catalogue(Btf(small_kernel()), no_memory, False)
    assert [(f.name, f.position) for f in found.named(["only_returns"], VMLINUX)] == [("only_returns", None)]
    with pytest.raises(UsageError, match="no function absent"):
        found.named(["absent"], VMLINUX)
