"""What a collector is asked to do. It travels to another process or host through typed.py."""

from dataclasses import dataclass, field
from typing import Optional

from pktrace.filter.tree import Tree

BACKENDS = ("tracing-multi", "kprobe-multi", "trampoline", "kprobe")
DETAILS = ("stack", "caller", "meta", "skb", "shared-info", "cb", "conntrack")
MAX_SNAPLEN = 2048
MAX_SHOWN_FIELDS = 16


@dataclass
class Request:
    filter: Optional[Tree] = None  # None takes every network packet
    filter_text: str = ""
    backend: str = "auto"
    exhaustive: bool = False
    inner: bool = False
    conntrack: bool = False
    keep_ssh: bool = False  # also trace the ssh connection that the collector was started over
    returns: bool = False
    drops_only: bool = False
    sample: int = 1  # follow one matching packet in this many
    snaplen: int = 0  # 0 keeps headers only
    ring_mib: int = 16  # a power of two
    max_packets: int = 8192  # followed at once; a power of two
    details: list[str] = field(default_factory=list)  # from DETAILS, recorded at every hop
    show: list[str] = field(default_factory=list)  # field paths such as skb.sk.sk_state
    non_skb_functions: list[str] = field(default_factory=list)
    all_programs: bool = False  # trace every tc and XDP program, however many there are
    modules: Optional[list[str]] = None  # None is every module
    kernel_btf: Optional[str] = None
    cache: bool = True
    heartbeat: bool = False  # a TICK about once a second, also while there is no traffic
