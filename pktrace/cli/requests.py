"""What the options ask of the collector, and where."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pktrace.cli.options import COMMANDS, Unstated
from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.filter.tree import Tree
from pktrace.session.source import Host
from pktrace.stream.framing import MAX_SOURCES

if TYPE_CHECKING:
    from pktrace.session.kube.source import Nodes

_RING_MIB_FOR_CHECKS = 128
_NEED_PACKETS = (
    *("full", "exhaustive", "write", "pcapng", "html", "junit", "on_failure", "stats", "interval", "count"),
    *("verbose", "flat", "output_limit_lines", "filter_func", "returns", "show", "filter_non_skb_funcs"),
    *("snaplen", "uprobe"),
)


def filter_text(options: Namespace, words: Sequence[str]) -> str:
    """The filter, from the one place where it was given. As in tcpdump, `words` need no quotes."""
    given = len(options.filter) + bool(words) + bool(options.filter_file)
    if given > 1:
        raise UsageError(
            "There is more than one filter. Give one, in quotes, and join its parts with 'and' or 'or'. "
            "A command to run goes after --."
        )
    if options.filter_file:
        from pktrace.filter.syntax.source import read_filter_file

        return read_filter_file(options.filter_file)
    return " ".join(options.filter or words)


def _conditions(options: Namespace) -> dict[str, str]:
    conditions = {
        "where_c": options.where_c,
        "ifname": options.filter_ifname or (None if options.interface == "any" else options.interface),
        "netns": options.filter_netns,
        "mark": options.filter_mark,
        "container": options.container,
        "pod": options.pod,
    }
    return {name: value for name, value in conditions.items() if value is not None}


def filter_tree(options: Namespace, text: str) -> Tree | None:
    conditions = _conditions(options)
    if not text and not conditions:
        return None
    from pktrace.filter.parse import parse

    return parse(text, **conditions)


def details(options: Namespace) -> list[str]:
    wanted = {
        "stack": options.output_stack,
        "caller": options.output_caller,
        "meta": options.output_meta,
        "skb": options.output_skb,
        "shared-info": options.output_skb_shared_info,
        "cb": options.output_skb_cb,
        "conntrack": options.output_conntrack,
    }
    return [name for name, given in wanted.items() if given]


def build_request(options: Namespace) -> Request:
    if options.kernel_btf and not (
        options.ssh or options.via or options.kube or os.path.isfile(options.kernel_btf)
    ):
        raise UsageError(f"--kernel-btf: there is no file {options.kernel_btf}. Check the path.")
    if options.pid and (options.kube or len(options.ssh) + len(options.via) > 1):
        raise UsageError(
            "A pid means a process of one host. With --pid give one --ssh or --via; in a cluster use --pod."
        )
    text = filter_text(options, options.words)
    named = [f"{name.replace('_', '-')} {value}" for name, value in _conditions(options).items()]
    try:
        tree = filter_tree(options, text)
    except UsageError as error:
        raise UsageError(f"{error}{_command_meant(options.words)}") from None
    return Request(
        filter=tree,
        filter_text=", ".join(filter(None, [" ".join(text.split()), *named])),
        backend=options.backend,
        light=options.light,
        counts=_shows_no_packets(options),
        exhaustive=options.exhaustive,
        inner=options.inner,
        conntrack=options.conntrack,
        keep_ssh=options.keep_ssh,
        returns=options.returns,
        drops_only=_needs_only_drops(options, filtered=tree is not None or bool(options.pid)),
        sample=options.sample,
        snaplen=options.snaplen,
        payload=not options.no_payload,
        ring_mib=_ring_size(options),
        max_packets=options.max_packets,
        details=details(options),
        show=list(dict.fromkeys(options.show)),
        non_skb_functions=list(dict.fromkeys(options.filter_non_skb_funcs)),
        all_programs=options.filter_trace_tc,
        modules=options.kmods or None,
        kernel_btf=options.kernel_btf,
        cache=not options.no_cache,
        uprobes=list(dict.fromkeys(options.uprobe)),
        pids=list(dict.fromkeys(options.pid)),
        heartbeat=bool(options.interval or options.pcapng),
        watch_places=any(word in text for text in options.expect or () for word in ("netns:", "dev:")),
    )


def _ring_size(options: Namespace) -> int:
    """One packet that finds no room leaves a check undecided, and short connections outrun the reader."""
    needs_every_packet = options.expect and not options.drops
    is_free = isinstance(options.ring_size, Unstated)
    return _RING_MIB_FOR_CHECKS if needs_every_packet and is_free else int(options.ring_size)


def _command_meant(words: Sequence[str]) -> str:
    """A command that is misspelled, or comes after an option, is taken for a filter."""
    import difflib

    close = (
        difflib.get_close_matches(words[0][:60], [*COMMANDS, "--help", "--version"], 1, 0.75) if words else []
    )
    return f"\nDid you mean: pktrace {close[0]}" if close else ""


def _needs_only_drops(options: Namespace, *, filtered: bool) -> bool:
    """Whether healthy packets can stay in the kernel, which is far cheaper.

    --on-failure needs them for faults without a drop, but all of a host's would slow the command down.
    """
    other_uses = ("expect", "write", "pcapng", "html", "json", "stats", "interval", "count")
    needs_all = filtered or any(getattr(options, use) for use in other_uses)
    return bool(options.drops or (options.on_failure and not needs_all))


def _shows_no_packets(options: Namespace) -> bool:
    """Whether nothing prints, keeps or checks single packets or their hops."""
    if options.subcommand != "trace" or options.kube or len(options.ssh) + len(options.via) > 1:
        return False
    if any(getattr(options, name) for name in _NEED_PACKETS) or details(options) or options.sample > 1:
        return False
    if any(text.strip() != "no-findings" for text in options.expect or ()):
        return False
    return bool(options.brief or options.quiet or (options.expect and not options.json))


def skips_routine(options: Namespace) -> bool:
    """Whether --count passes over routine drops. It does where they are not printed."""
    prints_them = options.all_drops or options.json or options.flat or options.output_limit_lines
    return bool(options.drops and not prints_them)


def hosts(options: Namespace) -> list[Host]:
    found = [*map(Host.over_ssh, options.ssh), *map(Host.via, options.via)]
    if len(found) > MAX_SOURCES:
        raise UsageError(f"One trace takes {MAX_SOURCES} hosts at most. Split them between several.")
    for number, host in enumerate(found):
        if host in found[:number]:
            raise UsageError(f"{host.label} is given twice, and would show each packet twice. Give it once.")
    return found


def image(given: str | None) -> str:
    reference = given or os.environ.get("PKTRACE_IMAGE")
    if not reference:
        raise UsageError(
            "The nodes need pktrace's image, and none is named. Build it with scripts/build-image, push it "
            "to a registry that they can reach, and give --image REF or set PKTRACE_IMAGE."
        )
    if reference.split() != [reference] or not reference.isprintable():
        raise UsageError(f"{reference[:60]!r} is no name of an image. Write it like REGISTRY/pktrace:TAG.")
    return reference


def nodes(options: Namespace, request: Request) -> Nodes | None:
    """Asks the cluster, if there is one."""
    if not options.kube:
        return None
    from pktrace.session.kube.kubectl import Kubectl
    from pktrace.session.kube.source import Nodes

    if len(set(options.node)) >= MAX_SOURCES:
        raise UsageError(f"One trace takes {MAX_SOURCES - 1} --node at most. Split them between several.")
    kubectl = Kubectl(kubeconfig=options.kubeconfig, context=options.context, namespace=options.namespace)
    return Nodes(
        kubectl,
        image(options.image),
        request,
        nodes=options.node,
        pod=options.pod,
        container=options.container,
    )
