"""What `pktrace watch` makes of a case's first occurrence, beside a full trace."""

import pytest

from tests.kernel import watching
from tests.kernel.cases.judging import of_type
from tests.kernel.cases.names import CASES
from tests.kernel.test_cases import end_connections, selection, set_up, trace
from tests.kernel.watching import LESS, LOUDER, NOTHING, SAME

pytestmark = [pytest.mark.kernels("7.3"), pytest.mark.quick_on()]
FAILURES = ("refused", "reset", "icmp-error", "stalled", "full-size-stall", "zero-window", "no-route")
# Every other fault that causes a drop or a failure of TCP must get the trace's first finding.
EXCEPTIONS = {
    "bond-backup": (NOTHING, "the drop has no reason, so only a trace of it tells that it is a loss"),
    "conntrack-window": (NOTHING, "it looks like a client that has aborted its download"),
    "healthy-test-suite": (LOUDER, "only a trace sees that the client which was refused connected later"),
    "multicast-join-device": (NOTHING, "without a filter, unwanted multicast is passed over"),
    "ovs-drop-flow": (NOTHING, "the kernel frees the packet as if all were well"),
    "wireguard-source": (LESS, "only the device's counter shows it"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_says_what_a_full_trace_does(net, name, tmp_path):
    view = ['netns == "client"'] * ("--filter-netns" in selection(name))  # the others stand for far hosts
    with set_up(name), watching.beside_a_trace(tmp_path, *view) as running:
        _, records = trace(name, tmp_path / "trace", "")
        running.process.terminate()
        running.process.wait(300)
        end_connections()
    traced, drops, watched = of_type(records, "finding"), watching.drops_in(records), running.findings
    result = watching.compare(watched, traced, drops, of_type(records, "note"))
    is_loss = traced and ("dropped" in traced[0]["headline"] or traced[0]["cause"] in FAILURES)
    expected = EXCEPTIONS[name][0] if name in EXCEPTIONS else SAME if is_loss or watched else NOTHING

    assert result == expected, [*map(watching.described, traced[:1]), *map(watching.described, watched)]
