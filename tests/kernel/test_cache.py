"""What a start keeps for the next must serve that one as a fresh start would."""

import contextlib
import shutil
from pathlib import Path

import pytest

from pktrace.collect.discover import cache
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.filter.parse import parse


@pytest.mark.quick_on("7.3")
def test_kept_templates_use_their_own_traces_maps_and_broken_ones_are_replaced(net):
    def start(port):
        tracer = Tracer(Request(filter=parse(f"udp port {port}"), light=True), stack)
        tracer.start(lambda _text: None, lambda: False)
        return tracer

    net.warm_up()
    net.server.nft("table ip fw { chain in { type filter hook input priority 0; udp dport 7-9 drop; }; }")
    shutil.rmtree(cache.FOLDER, ignore_errors=True)
    kept = Path(cache.FOLDER, "templates")
    # All stay open, so each has its maps under other descriptors.
    with contextlib.ExitStack() as stack:
        fresh, written = start(7), kept.stat()
        warm = start(8)
        assert kept.stat().st_mtime_ns == written.st_mtime_ns
        kept.write_bytes(kept.read_bytes()[:-8])
        again = start(9)
        assert kept.stat().st_size >= written.st_size
        for port in (7, 8, 8, 9, 9, 9):
            net.client.send("10.0.2.2", port)
        assert [each.shared.counter("serial") for each in (fresh, warm, again)] == [1, 2, 3]
