"""Python's side of the records, roles and cookies, against the compiled objects."""

import json
import subprocess
from pathlib import Path

import pytest

import pktrace
from pktrace import abi
from pktrace.collect.discover.discovery import MAX_OTHER_POSITION, MAX_POSITION, Function
from pktrace.collect.load.probes import MAX_FUNCTIONS, Numbering, role_mask
from pktrace.errors import CannotTrace
from pktrace.forms import Form
from pktrace.kernel.symbols import Symbol
from pktrace.stream.records import Traced
from pktrace.subsystems.framework.declarations import ROLES
from pktrace.subsystems.link.device import TRACEPOINT_GATES
from scripts.build_bpf import OBJECTS, compiler
from scripts.generate_abi import object_btf, source
from tests.unit.small_kernel import compiler_confirms

PACKAGE = Path(pktrace.__file__).parent


@pytest.mark.parametrize("name", OBJECTS)
def test_the_generated_module_is_that_of_the_object(name):
    assert (PACKAGE / "abi.py").read_text() == source(object_btf(PACKAGE / "collect" / name))


def test_the_records_of_released_formats_have_not_changed():
    frozen = json.loads((Path(__file__).parent / "samples/layout.json").read_text())
    for name, then in frozen.items():
        now = getattr(abi, name)
        if isinstance(now, Form):
            numbered = now.read(bytes(range(now.size)))._asdict()
            now = {
                field: value.hex() if isinstance(value, bytes) else value for field, value in numbered.items()
            }
        assert now == then, name


def test_notes_are_whole_words():
    assert {
        form.size % 8 for name, form in vars(abi).items() if name.endswith("_NOTE") and name != "HEADERS_NOTE"
    } == {0}


def test_each_header_includes_what_it_uses(tmp_path):
    headers = sorted((PACKAGE.parent / "bpf").glob("*.h"))
    for header in headers:
        (tmp_path / f"{header.stem}.c").write_text(f'#include "{header}"\n')
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(tmp_path), "ZIG_LOCAL_CACHE_DIR": str(tmp_path)}
    for header in headers:
        result = subprocess.run(
            [*compiler(direct_loads=True), "-c", f"{header.stem}.c"],
            cwd=tmp_path,
            env=caches,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr


def test_every_role_is_handed_out_and_fits_a_setting():
    given = {
        *(role.name for role in ROLES.values()),
        *TRACEPOINT_GATES.values(),
        "PLAIN",
        "NO_SKB",
        "RESCAN",
        "EVIDENCE",
    }
    assert {f"ROLE_{role}" for role in given} == {name for name in vars(abi) if name.startswith("ROLE_")}
    assert abi.ROLE_EVIDENCE < 32


def test_birth_roles_are_in_the_order_of_their_relations():
    assert (
        len(
            {
                getattr(abi, f"ROLE_{r}") - getattr(abi, f"RELATION_{r}")
                for r in ("COPY", "FRAGMENT", "SEGMENT")
            }
        )
        == 1
    )


def function(name="f", position=0, other=None, reach="skb", clone=False):
    return Function(name, "vmlinux", 1, 16, position, reach, other, "s32", True, [Symbol(4096, clone)])


def macros_confirm(claims):
    return compiler_confirms('#include "settings.h"', claims, f"-I{PACKAGE.parent}/bpf")


def numbering(*, returns=False, exhaustive=False):
    return Numbering(returns, exhaustive, False)


def test_the_programs_macros_read_back_what_a_cookie_was_given():
    plain, returning = numbering(), numbering(returns=True)
    for _ in range(MAX_FUNCTIONS - 2):
        returning.cookie("PLAIN", Traced("f"))
    widest = function(position=MAX_POSITION, other=MAX_OTHER_POSITION, reach="skb **")
    cases = [
        (plain.probe(function()), (1, 0, abi.ROLE_PLAIN, 0, 0, 0)),
        (plain.probe(function("__copy_skb_header", 0, 1)), (2, 1, abi.ROLE_COPY, 1, 0, 0)),
        (plain.probe(function("skb_gro_receive", 0, 1)), (3, 1, abi.ROLE_GRO, 1, 0, 0)),
        (
            plain.probe(function("nft_lookup_eval", 2, None, "x")),
            (4 | abi.FOR_EACH_RULE, 2, abi.ROLE_NFT_EXPRESSION, 0, 1, 1),
        ),
        (plain.probe(function(position=None, reach=""), "RESCAN"), (5, 0, abi.ROLE_RESCAN, 0, 0, 0)),
        (returning.probe(function("__kfree_skb")), (MAX_FUNCTIONS - 1, 0, abi.ROLE_FREE, 0, 0, 0)),
        (returning.probe(widest), (MAX_FUNCTIONS, MAX_POSITION, 0, MAX_OTHER_POSITION + 1, 1, 1)),
    ]
    readers = [f"{name}_OF({{}}ULL)" for name in ("FUNCTION", "POSITION", "ROLE", "OTHER")]
    readers += [f"!!HAS_FLAG({{}}ULL, {name})" for name in ("INDIRECT", "RETURN")]
    claims = [
        f"{reader.format(probe.cookie)} == {value}"
        for probe, values in cases
        for reader, value in zip(readers, values)
    ]
    assert macros_confirm(claims)
    with pytest.raises(CannotTrace, match="--kmods"):
        returning.probe(function())


def test_a_module_that_is_loaded_again_and_again_uses_up_no_numbers():
    numbers, in_module = numbering(), function()._replace(module="bridge")
    assert len({numbers.probe(in_module).cookie for _ in range(MAX_FUNCTIONS + 1)}) == 1
    numbers.probe(in_module._replace(returns="void"))  # another build of it
    assert list(numbers.unsent.values()) == [Traced("f", "s32"), Traced("f", "void")]


def test_only_a_mere_hop_gets_a_small_program():
    plain = numbering()
    assert plain.probe(function()).is_plain
    assert not any(plain.probe(function(name)).is_plain for name in ("__kfree_skb", "nf_hook_slow"))
    assert not plain.probe(function(), evidence=1).is_plain
    assert not numbering(returns=True).probe(function()).is_plain
    assert not numbering(exhaustive=True).probe(function()).is_plain


def test_a_program_runs_without_a_hint_only_where_the_hint_cannot_tell():
    plain = numbering()
    always = [function("nf_hook_slow"), function(other=1), function(reach="skb **")]
    probes = [plain.probe(each) for each in (function(), function("__kfree_skb"), *always)]
    assert [probe.needs_every_call for probe in probes] == [False, False, True, True, True]
    claims = [f"!!HAS_FLAG({probe.cookie}, ALWAYS) == {probe.needs_every_call:d}" for probe in probes]
    assert macros_confirm(claims)


def test_a_compilers_clone_is_not_trusted_with_a_role():
    assert numbering().probe(function("tcp_v4_do_rcv", 1, clone=True)).role == "PASSIVE"


def test_the_mask_has_one_bit_for_each_role():
    probes = [numbering().probe(function(name)) for name in ("a", "b", "__kfree_skb")]
    assert role_mask(probes) == 1 << abi.ROLE_PLAIN | 1 << abi.ROLE_FREE
