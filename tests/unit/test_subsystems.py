"""Evidence against a small kernel's types, and the rule that kernel functions are named in one folder."""

import ast
import re
from pathlib import Path

import pytest

import pktrace
from pktrace import abi
from pktrace.collect.discover import evidence
from pktrace.collect.discover.discovery import Signatures
from pktrace.kernel.btf import Btf
from pktrace.kernel.symbols import Symbol
from pktrace.output import phrases
from pktrace.subsystems.framework import declarations
from pktrace.subsystems.framework.declarations import DROP, Reading
from pktrace.subsystems.framework.rules import needed_functions
from tests.unit.small_kernel import compile_to_btf, compiler_confirms
from tests.unit.streams import verdict_of

PACKAGE = Path(pktrace.__file__).parent
SOURCE = """
struct net_device { char name[16]; unsigned char *dev_addr; };
struct route { long first; unsigned gateway; };
struct control { long first; struct net_device *from; };
struct sk_buff { long first; struct net_device *dev; unsigned long dst; char cb[48]; unsigned short tci; };
struct route a_route; struct control a_control;
int forward(const struct net_device *to, struct sk_buff *skb, int flags, void *private) { return 0; }
"""


@pytest.fixture(scope="module")
def btf():
    return Btf(compile_to_btf(SOURCE))


def located(btf, monkeypatch, path, at="forward", clone=False):
    monkeypatch.setattr(evidence, "EVIDENCE", {at: {"it": Reading(path, "")}})
    functions = [f._replace(symbols=[Symbol(1, clone)]) for f in Signatures(btf, "vmlinux").skb_functions()]
    return next(evidence.locate_evidence(btf, "vmlinux", functions), None)


@pytest.mark.parametrize(
    ("path", "root", "pointers", "offset", "size"),
    [
        ("to.name", 0, [], "net_device, name", 16),
        ("skb.dev.name", evidence.SKB, ["sk_buff, dev"], "net_device, name", 16),
        ("skb.cb(control).from.name", evidence.SKB, ["sk_buff, cb[8]"], "net_device, name", 16),
        ("private(route).gateway as ipv4", 3, [], "route, gateway", 4),
        ("to.dev_addr as mac", 0, ["net_device, dev_addr"], "net_device, name", 6),
        ("skb.gone | skb.cb(gone).x | skb.tci", evidence.SKB, [], "sk_buff, tci", 2),
    ],
)
def test_a_path_leads_where_the_compiler_puts_the_field(btf, monkeypatch, path, root, pointers, offset, size):
    found = located(btf, monkeypatch, path)
    assert (found.root, found.is_root, found.field.size, len(found.field.pointers)) == (
        root,
        False,
        size,
        len(pointers),
    )
    pairs = zip([*pointers, offset], [*found.field.pointers, found.field.offset])
    assert compiler_confirms(SOURCE, [f"__builtin_offsetof(struct {member}) == {at}" for member, at in pairs])


def test_a_number_that_is_cast_loses_its_flag_bits(btf, monkeypatch):
    assert located(btf, monkeypatch, "skb.dst(route).gateway", DROP).field.pointers == (
        16 | abi.POINTER_HAS_FLAGS,
    )


def test_an_arguments_own_bits(btf, monkeypatch):
    found = located(btf, monkeypatch, "flags & 0x70")
    assert (found.root, found.is_root, found.field.shift, found.field.bits) == (2, True, 4, 3)


@pytest.mark.parametrize(
    "path", ["gone.name", "to.gone", "private(gone).first", "skb.cb[48]", "skb.dst(route)"]
)
def test_a_path_that_the_kernel_lacks_gives_no_evidence(btf, monkeypatch, path):
    assert located(btf, monkeypatch, path) is None


def test_the_arguments_of_a_compilers_copy_are_no_evidence(btf, monkeypatch):
    assert located(btf, monkeypatch, "to.name", clone=True) is None


def test_a_verdict_carries_the_evidence_that_it_rests_on_as_text():
    seen = {"bridge": "br\x1b0", "port": "left", "to": "left", "hairpin": 0}
    verdict = verdict_of(
        "br_handle_frame br_forward", ("NOT_SPECIFIED", "br_forward"), seen={"br_forward": seen}
    )
    assert {fact.name: fact.value for fact in verdict.evidence} == seen
    assert "seen at br_forward: bridge br\\x1b0, port left, to left, hairpin 0" in phrases.verdict_details(
        verdict
    )


def test_all_evidence_fits_the_programs_tables():
    counts = [len(fields) for fields in declarations.EVIDENCE.values()]
    assert sum(counts) <= abi.MAX_PATHS - abi.MAX_SHOWN_FIELDS
    assert sum(count // 4 + 1 for count in counts) < abi.MAX_EVIDENCE
    assert max(counts) // 4 < abi.MAX_EVIDENCE_AT_ONCE


def test_no_kernel_function_is_named_outside_the_subsystems():
    known = needed_functions() | declarations.HELPERS.exact | declarations.MILESTONES.exact
    known |= {place for cause in declarations.CAUSES for place in cause.places.exact}
    allowed = {"consume_skb", "__kfree_skb", "tcp_ack"}  # lifetime hooks, and a field of the JSON
    found = {}
    for path in PACKAGE.rglob("*.py"):
        if PACKAGE / "subsystems" not in path.parents:
            tree = ast.parse(path.read_text())
            docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
            texts = (n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and n not in docstrings)
            words = {word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text)}
            found.update(dict.fromkeys(words & known - allowed, path.name))
    assert found == {}
