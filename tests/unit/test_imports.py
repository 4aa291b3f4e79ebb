"""The package's layers, and what the parts that are shipped over ssh may use."""

import ast
import marshal
import sys
import sysconfig
import zlib
from graphlib import CycleError, TopologicalSorter
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

import pytest

from pktrace.session import launch

ROOT = Path(__file__).resolve().parents[2]
OLDEST_PYTHON = (3, 9)

# A part may import itself and the parts of earlier layers.
LAYERS = [
    {"errors", "typed", "version", "wire", "words"},
    {"forms"},
    {"abi"},
    {"model"},
    {"kernel", "stream"},
    {"filter", "subsystems"},
    {"config"},
    {"packets"},
    {"capture", "collect", "flows"},
    {"findings"},
    {"diff", "expect"},
    {"output"},
    {"probe", "session"},
    {"watch", "why"},
    {"api", "cli"},
    {"__init__", "__main__", "pytest_plugin"},
]
LAYER_OF = {part: number for number, layer in enumerate(LAYERS) for part in layer}
COLLECTOR_PARTS = {"kernel", "stream", "subsystems", "config", "collect"}
# Modules of the standard library that the oldest Python lacks.
TOO_NEW = {"annotationlib", "compression", "tomllib"}


class Import(NamedTuple):
    importer: str
    line: int
    target: str

    def __str__(self):
        return f"{self.importer}:{self.line} imports {self.target}"


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


FILES = {module_name(path): path for path in sorted((ROOT / "pktrace").rglob("*.py"))}


def part_of(module):
    return module.split(".")[1]


def resolve(name, files):
    """The module of ours that a dotted name lies in, or else the top-level package that it comes from."""
    pieces = name.split(".")
    for length in range(len(pieces), 0, -1):
        module = ".".join(pieces[:length])
        for candidate in (module, f"{module}.__init__"):
            if candidate in files:
                return candidate
    return pieces[0]


def imports_of(module, source, files=FILES):
    """Those inside functions count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for target in sorted({resolve(name, files) for name in names}):
            yield Import(module, node.lineno, target)


def points_the_wrong_way(found):
    if not found.target.startswith("pktrace."):
        return False
    importer, target = part_of(found.importer), part_of(found.target)
    return importer != target and LAYER_OF[target] >= LAYER_OF[importer]


def is_standard(name):
    if hasattr(sys, "stdlib_module_names"):
        return name in sys.stdlib_module_names and name not in TOO_NEW
    spec = find_spec(name)
    origin = (spec and spec.origin) or "missing"
    in_library = origin.startswith(sysconfig.get_path("stdlib")) and "-packages" not in origin
    return in_library or origin in ("built-in", "frozen")


@pytest.fixture(scope="module")
def imports():
    return {module: list(imports_of(module, path.read_bytes())) for module, path in FILES.items()}


def test_every_part_has_a_layer():
    assert {part_of(module) for module in FILES} <= set(LAYER_OF)


def test_imports_point_one_way(imports):
    assert [str(each) for found in imports.values() for each in found if points_the_wrong_way(each)] == []


def cycle_in(imports):
    graph = {module: {each.target for each in found} for module, found in imports.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_modules_form_a_cycle(imports):
    assert cycle_in(imports) is None


def test_a_cycle_through_a_function_is_seen():
    sources = {"pktrace.a": "import pktrace.b", "pktrace.b": "def late():\n    from . import a"}
    found = {module: list(imports_of(module, source, sources)) for module, source in sources.items()}
    assert set(cycle_in(found)) == set(sources)


def test_the_collector_and_all_that_it_imports_are_shipped_and_need_only_the_standard_library(imports):
    waiting = [module for module in FILES if part_of(module) in COLLECTOR_PARTS]
    seen = set(waiting)
    foreign = []
    while waiting:
        for found in imports[waiting.pop()]:
            if found.target not in FILES:
                foreign += [] if is_standard(found.target) else [str(found)]
            elif found.target not in seen:
                seen.add(found.target)
                waiting.append(found.target)

    assert "pktrace.errors" in seen
    assert foreign == []
    shipped = marshal.loads(zlib.decompress(launch.bundle()[12:]))
    assert {f"/<shipped>/{module.replace('.', '/')}.py" for module in seen} <= shipped.keys()


def test_everything_has_the_syntax_of_the_oldest_python():
    assert FILES
    for path in FILES.values():
        ast.parse(path.read_bytes(), str(path), feature_version=OLDEST_PYTHON)


@pytest.mark.parametrize(
    ("source", "wrong"),
    [
        ("from pktrace.output.text.output import story", True),
        ("import pktrace.output.text.output", True),
        ("from pktrace import output", True),
        ("from ..output import text", True),
        ("def late():\n    from pktrace.output import text", True),
        ("from pktrace.collect import ring", True),
        ("from pktrace import trace", True),
        ("from . import causes", False),
        ("from pktrace.model import Packet", False),
        ("import json", False),
    ],
)
def test_the_check_sees_every_spelling_of_an_import(source, wrong):
    names = ["__init__", "model", "output.__init__", "output.text", "collect.ring", "packets.causes"]
    [found] = imports_of("pktrace.packets.analyzer", source, {f"pktrace.{name}" for name in names})
    assert points_the_wrong_way(found) == wrong
