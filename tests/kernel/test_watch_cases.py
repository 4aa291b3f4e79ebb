"""What `pktrace watch` makes of a case's first occurrence, beside a full trace."""

from collections import Counter

import pytest

from tests.kernel import watching
from tests.kernel.cases.judging import of_type
from tests.kernel.cases.names import CASES
from tests.kernel.test_cases import end_connections, selection, set_up, trace

pytestmark = [pytest.mark.kernels("7.3"), pytest.mark.quick_on()]
FAILED = ("refused", "reset", "never-connected", "stalled")
LOUDER = ("healthy-test-suite",)  # only a trace sees that the client which was refused connected later
RESULTS = {}  # of the faults that cause a drop or a failure of TCP


@pytest.mark.parametrize("name", CASES)
def test_it_contradicts_no_full_trace(net, name, tmp_path):
    view = ['netns == "client"'] * ("--filter-netns" in selection(name))  # the others stand for far hosts
    with set_up(name), watching.beside_a_trace(tmp_path, *view) as running:
        _, records = trace(name, tmp_path / "trace", "")
        running.process.terminate()
        running.process.wait(300)
        end_connections()
    traced, drops, watched = of_type(records, "finding"), watching.drops_in(records), running.findings
    result = watching.compare(watched, traced, drops, of_type(records, "note"))
    has_failed = any(each["outcome"] in FAILED for each in of_type(records, "conversation"))
    if traced and (watched or has_failed or any(not each["routine"] for each in drops)):
        RESULTS[name] = result
    print(f"\n{name}: {RESULTS.get(name, 'not counted')}")
    for who, findings in (("trace", traced), ("watch", watched)) if result != watching.SAME else ():
        for finding in findings[:3]:
            print(f"  {who}: {watching.described(finding)}")
    assert result != watching.CONTRADICTS
    assert (result == watching.LOUDER) == (name in LOUDER)


def test_most_faults_get_the_same_first_finding():
    counts = Counter(RESULTS.values())
    print(dict(counts))
    assert counts[watching.SAME] >= watching.LEAST_SAME * len(RESULTS) > 0
