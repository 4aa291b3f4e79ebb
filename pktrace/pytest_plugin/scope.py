"""Which packets belong to a test, and the one kernel filter that lets through those of all tests."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from pktrace.api.selection import Selector, by_filter
from pktrace.errors import UsageError
from pktrace.filter.ebpf.locate import MAX_HEADERS
from pktrace.filter.needs import needs_of
from pktrace.filter.parse import parse
from pktrace.filter.protocols import HeaderTable
from pktrace.filter.tree import Group, HasHeader, Header, HeaderField, Node, Not, Tree

_MAX_FILTERS = 64  # more could outgrow what the kernel takes


class Scope(NamedTuple):
    filter: str | None = None
    netns: str | None = None
    process: bool | None = None  # None: by process if nothing else is given
    all_drops: bool | None = None  # None: as the command line says
    ignore: tuple[str, ...] = ()  # beside those of the run

    @classmethod
    def of_marker(cls, arguments: tuple[object, ...], keywords: dict[str, Any]) -> Scope:
        given = dict(keywords, **dict(zip(["filter"], arguments)))
        if isinstance(ignore := given.get("ignore", ()), (str, list)):
            given["ignore"] = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        kinds = {"ignore": tuple, "filter": str, "netns": str, "process": bool, "all_drops": bool}
        if len(given) != len(arguments) + len(keywords) or not all(
            name in kinds and (value is None or isinstance(value, kinds[name]))
            for name, value in given.items()
        ):
            raise UsageError(
                "The marker takes a filter, netns=NAME, ignore=CAUSES, and True or False for process and "
                'all_drops, as in pktrace("tcp port 80", netns="client").'
            )
        return cls(**given)

    def selector(self) -> Selector:
        """For the filter and the namespace. Raises UsageError."""
        tree = parse(self.filter, netns=self.netns)
        try:
            return by_filter(tree)
        except UsageError:
            raise UsageError(
                "A test's packets are picked from the run's one trace, by headers, dev, pid, comm, skb.mark "
                "and the name or inode of a namespace. For any other filter use pktrace.trace() in the test."
            ) from None


def shared_filter(texts: Iterable[str | None]) -> Tree | None:
    """Matches at least what any of these filters does. None is every packet."""
    distinct = list(dict.fromkeys(texts))
    trees = [tree for text in distinct if (tree := parse(text))]
    if len(trees) < len(distinct) or not 0 < len(trees) <= _MAX_FILTERS:
        return None
    needs = [needs_of(tree) for tree in trees]
    # These two change how and where the whole filter sees a packet, and a test may make its namespace later.
    if len({(each.vlan, each.link) for each in needs}) > 1 or any(each.namespaces for each in needs):
        return None
    table = HeaderTable()
    tests = [_renumbered(tree.test, _merge(tree.headers, table)) for tree in trees if tree.test]
    test = tests[0] if len(tests) == 1 else Group("or", tests)
    return Tree(test, table.headers) if len(table.headers) <= MAX_HEADERS else None


def _merge(own: list[Header], shared: HeaderTable) -> list[int]:
    """Adds a filter's headers to the shared ones, and returns where each is there."""
    places: list[int] = []
    for header in own:
        places.append(shared.add(header._replace(parents=[places[parent] for parent in header.parents])))
    return places


def _renumbered(node: Node, places: list[int]) -> Node:
    if isinstance(node, Group):
        return Group(node.op, [_renumbered(arg, places) for arg in node.args])
    if isinstance(node, Not):
        return Not(_renumbered(node.arg, places))
    return node._replace(header=places[node.header]) if isinstance(node, (HasHeader, HeaderField)) else node
