"""Ten thousand rules of iptables-nft, which every packet of the benchmark is tried against."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from bench.traffic import CLOSED_ADDRESS

RULES = 10_000
LAST_RULE = f"-A INPUT -d {CLOSED_ADDRESS}/32 -p udp -j DROP"
_KINDS = ("-p tcp -m tcp --dport {0}", "-p udp -m udp --dport {0}", "-p udp -m multiport --sports 1,{0}")


@contextmanager
def loaded(netns: str) -> Iterator[None]:
    def run(*command: str, text: str = "") -> None:
        subprocess.run(
            ["ip", "netns", "exec", netns, *command],
            input=text,
            text=True,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    # No port of the traffic is among these.
    tests = (_KINDS[number % len(_KINDS)].format(10_000 + number) for number in range(RULES - 1))
    rules = [f"-A INPUT {test} -m comment --comment service -j DROP" for test in tests]
    run("iptables-nft-restore", text="\n".join(["*filter", *rules, LAST_RULE, "COMMIT\n"]))
    run("iptables-nft", "-S", "INPUT")  # as the tracers, it starts from the page cache
    try:
        yield
    finally:
        run("iptables-nft-restore", text="*filter\nCOMMIT\n")
