"""Every option of a trace and of `report`, as data. The parser, the help and the completions come from it."""

from __future__ import annotations

from typing import Callable, NamedTuple

from pktrace.cli import values
from pktrace.collect.request import BACKENDS, MAX_SNAPLEN, Request


class Option(NamedTuple):
    spelling: str  # its flags, then the name of its value if it takes one: "-c --count N"
    help: str
    read: Callable[[str], object] = values.not_empty
    choices: tuple[str, ...] = ()
    default: object = None
    repeats: bool = False
    report: bool = False  # `report` takes it too

    @property
    def flags(self) -> list[str]:
        return [word for word in self.spelling.split() if word.startswith("-")]

    @property
    def value_name(self) -> str | None:
        last = self.spelling.split()[-1]
        return None if last.startswith("-") else last


COMMANDS = {
    "doctor": "what this host can do, and how to get the rest",
    "functions": "the functions found, and why any cannot be attached",
    "probe": "send a scapy-style packet and trace it",
    "report": "any output from a recording; needs no root",
    "diff": "where two recordings part ways",
    "kmod": "the global trampoline module: build, load, unload, status, source",
    "completion": "print the completion script for bash, zsh or fish",
}

GROUPS = {
    "Which packets": (
        Option("-f --filter EXPR", "pcap syntax or a scapy-style expression", str, repeats=True, report=True),
        Option("-F --filter-file FILE", "read the filter from a file, which may have comments", report=True),
        Option("--filter-ifname NAME", "only packets on this device", report=True),
        Option("--filter-netns NETNS", "only packets in this namespace: name, path, pid, inode", report=True),
        Option("--filter-mark MARK[/MASK]", "only packets with this mark", report=True),
        Option("--container NAME", "only packets in this container's namespace", report=True),
        Option("--pod NAME", "only packets in this pod's namespace", report=True),
        Option("--where-c --filter-skb-expr EXPR", "a C condition on skb, compiled by bcc"),
        Option("--inner", "also match the packet inside a tunnel"),
        Option("--conntrack", "also match a packet's connection as it was before NAT"),
        Option("--exhaustive", "run the filter at every function"),
        Option("--drops", "only dropped packets, each with its whole path", report=True),
        Option("--sample N", "follow one matching packet in N", values.whole_number(1, 10**9), default=1),
        Option("--keep-ssh", "also trace the ssh connection that pktrace runs over"),
        Option("--explain-filter", "show how the filter is understood, and exit"),
    ),
    "When to stop": (
        Option("-c --count N", "after N families of packets", values.whole_number(1), report=True),
        Option("--duration SECONDS", "after this long", values.seconds),
        Option("--stop-on EVENT", "at the first matching packet with this fate", choices=("drop",)),
        Option("--output-limit-lines N", "after N lines of --flat", values.whole_number(0), report=True),
    ),
    "Output": (
        Option("-v --verbose", "one line per hop, with its fields", report=True),
        Option("--json --output-json", "JSON lines", report=True),
        Option("--flat", "one line per event, as pwru prints", report=True),
        Option("-q --quiet", "print no packets, only the summary", report=True),
        Option("--stats", "tables of flows, verdicts, causes, paths and slow steps", report=True),
        Option("--interval SECONDS", "print those tables this often", values.seconds, report=True),
        Option("--pcapng FILE", "also write a capture for Wireshark", report=True),
        Option("--html FILE", "also write a self-contained page", report=True),
        Option("--output-file FILE", "write to a file instead of stdout", report=True),
        Option("--filter-func REGEX", "show only functions whose name matches", values.pattern, report=True),
        Option(
            "--timestamp STYLE",
            "how times are printed",
            choices=("absolute", "current", "relative", "none"),
            report=True,
        ),
        Option("--color WHEN", "colour", choices=("auto", "always", "never"), default="auto", report=True),
    ),
    "Detail at every hop": (
        Option("--returns", "return values, time spent and call nesting"),
        Option("--show --output-skb-metadata FIELD", "a field of the skb", values.field_paths, repeats=True),
        Option("--output-stack", "the kernel's stack", report=True),
        Option("--output-caller", "the calling function", report=True),
        Option("--output-meta", "the skb's metadata", report=True),
        Option("--output-skb", "the whole sk_buff", report=True),
        Option("--output-skb-shared-info", "the skb_shared_info", report=True),
        Option("--output-skb-cb", "the control buffer", report=True),
        Option("--output-conntrack", "the conntrack state", report=True),
        Option(
            "--filter-non-skb-funcs NAMES", "also these functions with no skb", values.names, repeats=True
        ),
        Option("--filter-trace-tc --filter-trace-xdp", "every tc and XDP program, however many there are"),
    ),
    "Recording": (
        Option("-w --write FILE", "keep a recording"),
        Option(
            "--snaplen BYTES", "keep this much of each packet", values.whole_number(0, MAX_SNAPLEN), default=0
        ),
        Option("--rotate-size SIZE", "start a new part of the recording at this size", values.size),
        Option("--rotate-total SIZE", "delete the oldest parts to stay under this size", values.size),
    ),
    "In CI": (
        Option("--expect EXPECTATION", "assert on the trace", repeats=True, report=True),
        Option("--junit FILE", "write the expectations' results as JUnit XML", report=True),
        Option("--on-failure", "keep quiet unless the command fails; then print the latest drops"),
        Option("--best-effort", "run the command even where the host cannot trace"),
        Option("--ready-file PATH", "created once tracing is on"),
    ),
    "Other hosts": (
        Option("--ssh HOST", "trace there, show here", repeats=True),
        Option("--via COMMAND", "the same through any command, such as kubectl exec -i POD --", repeats=True),
    ),
    "The collector": (
        Option("--backend NAME", "how functions are attached", choices=("auto", *BACKENDS), default="auto"),
        Option("--kmods NAMES", "attach to the kernel and only these modules", values.names, repeats=True),
        Option("--kernel-btf FILE", "the kernel's BTF, where it is not in /sys/kernel/btf"),
        Option(
            "--ring-size MIB",
            "the buffer between the kernel and pktrace",
            values.power_of_two(1, 1024),
            default=Request.ring_mib,
        ),
        Option(
            "--max-packets N",
            "how many packets can be followed at once",
            values.power_of_two(16, 1 << 20),
            default=Request.max_packets,
        ),
        Option("--no-cache", "neither read nor write the cache of the kernel's functions"),
    ),
    "Accepted for pwru's sake, and always on": (
        Option("--all-kmods", "every module is attached"),
        Option("--filter-track-skb --filter-track-skb-by-stackid", "packets and their clones are followed"),
        Option("--output-tuple", "addresses and ports are shown; =false hides them in --flat", report=True),
        Option("--output-tcp-flags", "TCP flags are shown; this adds them to --flat", report=True),
        Option("--output-tunnel", "the flow inside a tunnel is shown; this adds it to --flat", report=True),
        Option("--output-netns-names", "namespaces are named", report=True),
    ),
    "About pktrace": (
        Option("-h --help", "the short help", report=True),
        Option("--help-all", "every option", report=True),
        Option("--version", "the version"),
        Option("--debug", "print a traceback after an internal error", report=True),
    ),
}

OPTIONS = [option for group in GROUPS.values() for option in group]

PROBE_OPTIONS = (
    Option("--netns NETNS", "the namespace to start in: name, path, pid or inode"),
    Option("--dev NAME", "send through this device"),
    Option("--inject NAME", "send nothing, and have the packet arrive on this device"),
)
# A probe is its own filter, runs no command, and starts on this host.
NOT_FOR_PROBE = {
    *(
        option
        for option in GROUPS["Which packets"]
        if option.flags[0] not in ("--exhaustive", "--explain-filter")
    ),
    *GROUPS["Other hosts"],
    *(
        option
        for option in OPTIONS
        if {"--count", "--on-failure", "--best-effort", "--version"} & {*option.flags}
    ),
}

_ROTATE = "Keep a recording instead: -w FILE --rotate-size 100M --rotate-total 1G."
_INNER = "Give the inner packet's filter as the filter, and add --inner."

# pwru's flags that have no meaning here, each with what to do instead.
REPLACED = {
    "--filter-tunnel-pcap-l2": _INNER,
    "--filter-tunnel-pcap-l3": _INNER,
    "--filter-xdp-expr": "The ordinary filter applies to XDP too; --filter-ifname picks a device.",
    "--filter-track-bpf-helpers": "Those with an skb are traced; name others in --filter-non-skb-funcs.",
    "--filter-kprobe-batch": "Leave it out: the kprobe back end needs no tuning.",
    "--output-xdp-metadata": "-v shows an XDP program's device and result; --show takes fields of the skb.",
    "--output-bpfmap": "--filter-non-skb-funcs shows calls of map functions, but not their arguments.",
    "--output-file-max-size": _ROTATE,
    "--output-file-max-backups": _ROTATE,
    "--output-file-max-age": _ROTATE,
    "--output-file-compress": "Compress a recording instead: -w - | gzip > FILE.gz",
    "--netns-names-max-length": "Leave it out: names are never cut.",
    "--set-percpu-buf": "Leave it out; if events are lost, raise --ring-size.",
}
