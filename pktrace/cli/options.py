"""The commands, and every option of a trace and of those in IN_TABLE. tools.py has the others' options."""

from __future__ import annotations

from typing import Callable, NamedTuple

from pktrace.cli import values
from pktrace.collect.request import BACKENDS, LIMITS, PIDS, SEEDS, Limit, Request
from pktrace.output.times import TIMESTAMP_STYLES

# Which commands take an option. A probe is its own filter, runs no command, and starts on this host.
ALL = ("trace", "report", "probe")
LIVE = ("trace", "probe")
SELECT = ("trace", "report")  # those that select packets
TRACE = ("trace",)
REPORT = ("report",)
PROBE = ("probe",)
FAULT = ("fault",)  # which also takes all that a trace does
WHY = ("why",)
IN_TABLE = (*ALL, *FAULT, *WHY)
_REFUSED_BY_FAULT = ("keep_ssh", "conntrack", "inner", "sample", "best_effort")
# It picks its own packets, shows none of them, and stays on this host.
_OF_WHY = [
    "netns",
    "filter_netns",
    "ignore",
    "all_drops",
    "duration",
    "catch_up",
    "json",
    "quiet",
    "pcapng",
    "html",
    "output_file",
    "color",
    "write",
    "no_payload",
    "full",
    "backend",
    "kmods",
    "kernel_btf",
    "ring_size",
    "max_packets",
    "no_cache",
    "help",
    "help_all",
    "debug",
]


class Option(NamedTuple):
    spelling: str  # its flags, then the name of its value if it takes one: "-c --count N"
    help: str
    read: Callable[[str], object] = values.not_empty
    choices: tuple[str, ...] = ()
    default: object = None
    repeats: bool = False
    of: tuple[str, ...] = LIVE
    limit: Limit | None = None

    def is_of(self, command: str) -> bool:
        if command == "why":
            return self.attribute in _OF_WHY
        return command in self.of or (command == "fault" and "trace" in self.of)

    def is_listed_for(self, command: str) -> bool:
        return self.is_of(command) and not (command == "fault" and self.attribute in _REFUSED_BY_FAULT)

    @property
    def explanation(self) -> str:
        text = self.help + (f": {', '.join(self.choices)}" if self.choices else "")
        return f"{text} (default {self.default})" if self.default and self.value_name else text

    @property
    def flags(self) -> list[str]:
        return [word for word in self.spelling.split() if word.startswith("-")]

    @property
    def attribute(self) -> str:
        return next(flag for flag in self.flags if flag.startswith("--"))[2:].replace("-", "_")

    @property
    def value_name(self) -> str | None:
        last = self.spelling.split()[-1]
        return None if last.startswith("-") else last


class Unstated(int):
    """A number's default, as against the same number on the command line."""


def _number(spelling: str, help: str, field: str, of: tuple[str, ...] = LIVE) -> Option:
    """An option with the limit and the default of a field of Request."""
    limit = LIMITS[field]
    return Option(spelling, help, limit.parse, default=Unstated(getattr(Request, field)), of=of, limit=limit)


COMMANDS = {
    "why": "try a host, a port, a URL or a command, and say what is wrong",
    "doctor": "what this host can do, and how to get the rest",
    "functions": "the functions found, and why any cannot be attached",
    "probe": "send a scapy-style packet and trace it",
    "fault": "drop matching packets on purpose at their sockets, and trace",
    "watch": "explain drops and failed connections; cheap enough to leave on",
    "report": "any output from a recording or a capture; needs no root",
    "diff": "show what differs between two recordings",
    "kmod": "the global trampoline module: build, load, unload, status, source",
    "completion": "print the completion script for bash, zsh or fish",
}

GROUPS = {
    "Where it starts": (
        Option("--netns NETNS", "the namespace to start in: name, path, pid or inode", of=PROBE),
        Option("--dev NAME", "send through this device", of=PROBE),
        Option("--inject NAME", "send nothing, and have the packet arrive on this device", of=PROBE),
    ),
    "What to drop": (
        Option("--drop N|P%", "the first N, or that share, of the matching packets", values.fault, of=FAULT),
        Option("--seed N", "picks the share: the same seed, the same turns", SEEDS.parse, of=FAULT),
    ),
    "Which packets": (
        Option("-f --filter EXPR", "pcap syntax or a scapy-style expression", str, repeats=True, of=SELECT),
        Option("-F --filter-file FILE", "read the filter from a file, which may have comments", of=SELECT),
        Option("-i --interface DEV", "only packets on this device; 'any' is every one", of=SELECT),
        Option("--filter-ifname NAME", "only packets on this device", of=SELECT),
        Option(
            "--filter-netns NETNS", "only packets in this namespace: name, path, pid, inode, host", of=SELECT
        ),
        Option("--filter-mark MARK[/MASK]", "only packets with this mark", of=SELECT),
        Option("--container NAME", "only packets in this container, or bound for it", of=SELECT),
        Option("--pod NAME", "only packets in this pod, or bound for it", of=SELECT),
        Option(
            "--pid N",
            "only the packets of this process and its descendants",
            PIDS.parse,
            repeats=True,
            of=TRACE,
        ),
        Option("--where-c --filter-skb-expr EXPR", "a C condition on skb, compiled by bcc", of=TRACE),
        Option("--inner", "also match the packet inside a tunnel", of=TRACE),
        Option("--conntrack", "also match a packet's connection as it was before NAT", of=TRACE),
        Option("--exhaustive", "run the filter at every function"),
        Option("--drops", "only dropped packets, each with its whole path", of=SELECT),
        Option(
            "--since TIME", "from 03:15 UTC, a date and time, or 10m before the end", values.when, of=REPORT
        ),
        Option("--until TIME", "up to such a time", values.when, of=REPORT),
        Option(
            "--packet N", "that packet, its relatives and its conversation", values.packet_number, of=REPORT
        ),
        Option("--ignore CAUSE[:FILTER]", "make notes of the findings of this cause", repeats=True, of=ALL),
        Option("--all-drops", "count and show routine drops like any other", of=ALL),
        _number("--sample N", "follow one matching packet in N", "sample", of=TRACE),
        Option("--keep-ssh", "also trace the connection that pktrace runs over", of=TRACE),
        Option("--explain-filter", "show how the filter is understood, and exit"),
    ),
    "When to stop": (
        Option("-c --count N", "after N matching packets", Limit(1).parse, of=SELECT),
        Option("--duration SECONDS", "after this long", values.seconds),
        Option(
            "--catch-up SECONDS", "after Ctrl-C, read on for at most this long (default 3)", values.seconds
        ),
        Option(
            "--stop-on EVENT", "at the first drop, or the first settled finding", choices=("drop", "finding")
        ),
        Option("--output-limit-lines N", "after N lines of --flat", Limit(0).parse, of=ALL),
    ),
    "Output": (
        Option("-v --verbose", "one line per hop, with its fields", of=ALL),
        Option("--json --output-json", "JSON lines", of=ALL),
        Option("--flat", "one line per event, as pwru prints", of=ALL),
        Option("--brief", "print no packets, only conversations and findings", of=ALL),
        Option("-q --quiet", "print only the findings and the summary", of=ALL),
        Option("--stats", "tables of flows, verdicts, causes, paths and slow steps", of=ALL),
        Option("--interval SECONDS", "print those tables this often", values.seconds, of=ALL),
        Option("--pcapng FILE", "also write a capture for Wireshark", of=ALL),
        Option("--html FILE", "also write a self-contained page", of=ALL),
        Option("--output-file FILE", "write to a file instead of stdout", of=ALL),
        Option("--filter-func REGEX", "show only functions whose name matches", values.pattern, of=ALL),
        Option("--timestamp STYLE", "how times are printed", choices=TIMESTAMP_STYLES, of=ALL),
        Option("-n --numeric", "as in tcpdump, -nn too; addresses and ports are always numbers", of=ALL),
        Option("--color WHEN", "colour", choices=("auto", "always", "never"), default="auto", of=ALL),
    ),
    "Detail at every hop": (
        Option("--returns", "return values, time spent and call nesting"),
        Option("--show --output-skb-metadata FIELD", "a field of the skb", values.field_paths, repeats=True),
        Option("--output-stack", "the kernel's stack", of=ALL),
        Option("--output-caller", "the calling function", of=ALL),
        Option("--output-meta", "the skb's metadata", of=ALL),
        Option("--output-skb", "the whole sk_buff", of=ALL),
        Option("--output-skb-shared-info", "the skb_shared_info", of=ALL),
        Option("--output-skb-cb", "the control buffer", of=ALL),
        Option("--output-conntrack", "the conntrack state", of=ALL),
        Option(
            "--filter-non-skb-funcs NAMES", "also these functions with no skb", values.names, repeats=True
        ),
        Option("--filter-trace-tc --filter-trace-xdp", "every tc and XDP program, however many there are"),
    ),
    "The application": (
        Option(
            "--uprobe FILE:FUNCTION",
            "name this call on the packets that are sent within it",
            repeats=True,
            of=TRACE,
        ),
    ),
    "Recording": (
        Option("-w --write FILE", "keep a recording"),
        _number("--snaplen BYTES", "keep this much of each packet", "snaplen"),
        Option("--no-payload --no-dns-names", "record no DNS question, status code or alert"),
        Option("--with CAPTURE", "a capture from the far end, which says what arrived", of=REPORT),
        Option("--rotate-size SIZE", "start a new part of the recording at this size", values.size),
        Option("--rotate-total SIZE", "delete the oldest parts to stay under this size", values.size),
    ),
    "In CI": (
        Option("--expect EXPECTATION", "assert on the trace", repeats=True, of=ALL),
        Option("--junit FILE", "write the expectations' results as JUnit XML", of=ALL),
        Option("--on-failure", "keep quiet unless the command fails; then print the findings", of=TRACE),
        Option("--best-effort", "run the command even where the host cannot trace", of=TRACE),
        Option("--ready-file PATH", "created once tracing is on"),
    ),
    "Other hosts": (
        Option("--ssh HOST", "trace there, show here", repeats=True, of=TRACE),
        Option("--via COMMAND", "the same through a command: docker exec -i NAME", repeats=True, of=TRACE),
    ),
    "Kubernetes": (
        Option("--kube", "trace on the node of --pod, and on each --node, through kubectl", of=TRACE),
        Option("--node NAME", "a node to trace on", repeats=True, of=TRACE),
        Option("--image REF", "pktrace's image, which the nodes can pull; or set PKTRACE_IMAGE", of=TRACE),
        Option("--namespace NAME", "where pktrace's pods run, and a --pod NAME is; also -n", of=TRACE),
        Option("--context NAME", "kubectl's context", of=TRACE),
        Option("--kubeconfig FILE", "kubectl's configuration", of=TRACE),
    ),
    "The collector": (
        Option("--light", "attach only what the verdicts need: the same answers, and shorter paths"),
        Option("--full", "attach everything and read every packet, also where none is shown"),
        Option("--backend NAME", "how functions are attached", choices=("auto", *BACKENDS), default="auto"),
        Option("--kmods NAMES", "attach to the kernel and only these modules", values.names, repeats=True),
        Option("--kernel-btf FILE", "the kernel's BTF, where it is not in /sys/kernel/btf"),
        _number("--ring-size MIB", "the buffer between the kernel and pktrace", "ring_mib"),
        _number("--max-packets N", "how many packets can be followed at once", "max_packets"),
        Option("--no-cache", "neither read nor write the cache of the kernel's functions"),
    ),
    "Accepted for pwru's sake, and always on": (
        Option("--all-kmods", "every module is attached"),
        Option("--filter-track-skb --filter-track-skb-by-stackid", "packets and their clones are followed"),
        Option("--output-tuple", "addresses and ports are shown; =false hides them in --flat", of=ALL),
        Option("--output-tcp-flags", "TCP flags are shown; this adds them to --flat", of=ALL),
        Option("--output-tunnel", "the flow inside a tunnel is shown; this adds it to --flat", of=ALL),
        Option("--output-netns-names", "namespaces are named", of=ALL),
    ),
    "About pktrace": (
        Option("-h --help", "the short help", of=ALL),
        Option("--help-all", "every option", of=ALL),
        Option("--version", "the version", of=TRACE),
        Option("--debug", "print a traceback after an internal error", of=ALL),
    ),
}

OPTIONS = [option for group in GROUPS.values() for option in group]


def options_of(command: str) -> list[Option]:
    return [option for option in OPTIONS if option.is_of(command)]


_ROTATE = "Keep a recording instead: -w FILE --rotate-size 100M --rotate-total 1G."
_INNER = "Give the inner packet's filter as the filter, and add --inner."

_PAYLOAD = "For payloads, give --snaplen BYTES --pcapng FILE, and open that in Wireshark."

# tcpdump's flags that pktrace lacks, each with what to do instead.
TCPDUMP = {
    "-A": _PAYLOAD,
    "-X": _PAYLOAD,
    "-x": _PAYLOAD,
    "-D": "Every device is traced, in every namespace; -i DEV picks one.",
    "-e": "For Ethernet addresses, give --pcapng FILE, and open that in Wireshark.",
    "-l": "Leave it out: output is flushed as it comes.",
    "-p": "Leave it out: no device is made promiscuous.",
    "-Q": "Put 'inbound' or 'outbound' in the filter.",
    "-r": "Read a recording with: pktrace report FILE",
    "-s": "Headers are always kept. For more, give --snaplen BYTES.",
    "-t": "--timestamp says how times are printed.",
    "-U": "Leave it out: a recording is written as it comes.",
}

# The same for kubectl's, with --kube.
KUBECTL = {
    **dict.fromkeys(
        ("-A", "--all-namespaces"), "Write --pod NAMESPACE/NAME. --node traces every pod of a node."
    ),
    **dict.fromkeys(("-l", "--selector"), "`kubectl get pods -l` lists the pods. Name one with --pod."),
    **dict.fromkeys(("-o", "--output"), "For JSON, give --json. For a file, --output-file or -w."),
    **dict.fromkeys(("--as", "--cluster", "--server", "--token", "--user"), "Put it into a --context."),
}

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
    "--set-percpu-buf": "Leave it out; if pktrace misses events, raise --ring-size.",
}
