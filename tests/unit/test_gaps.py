"""pktrace's own gaps, in every output for people: never called a loss, and told only where they matter."""

import re

import pytest

from pktrace.cli.parser import parse
from pktrace.cli.views import Views
from pktrace.model import Verdict
from pktrace.packets.gaps import Counters
from tests.unit import builders as b

SKIPPED = b.family(2, complete=False, lacks_only_hops=True)
UNKNOWN = b.family(2, verdict=Verdict("unknown", "server", cause="end-lost"), complete=False)
GAP = re.compile(r"INCOMPLETE|lack hops|not everything")


@pytest.fixture
def told(tmp_path, capfd):
    """Returns a function that gives the text, the page's data, the capture and the JUnit report, as one."""

    def tell(family, counters, *more):
        files = [f"--{name}={tmp_path / name}" for name in ("html", "pcapng", "junit")]
        views = Views(parse(["r", *files, "--expect", "no-drops", *more], "report"), lambda _reason: None)
        lost = counters.lost()
        *events, summary = b.trace(
            b.family(1), family, lost=lost, complete=not lost.causes, remarks=counters.remarks()
        )
        for event in events:
            views.handle(event)
        views.finish(summary)
        views.close()
        page = re.findall(
            r'"(?:summary|answer|warnings)": ?(?:".*?"|\[.*?\])', (tmp_path / "html").read_text()
        )
        assert len(page) == 3
        others = ((tmp_path / name).read_text(errors="replace") for name in ("pcapng", "junit"))
        return "\n".join([*capfd.readouterr(), *page, *others])

    return tell


@pytest.mark.parametrize("counter", [None, *Counters._fields[:-1]])
@pytest.mark.parametrize("more", [(), ("-v",), ("--flat",), ("--stats",)])
def test_no_gap_is_called_a_loss(told, counter, more):
    text = told(b.family(2, complete=not counter), Counters(**{counter: 3} if counter else {}), *more)
    assert not re.search(r"\b(lost|loss)", text, re.IGNORECASE)
    assert ("The trace is INCOMPLETE: pktrace did not record 3" in text) == (counter not in (None, "skipped"))


def test_a_skipped_hop_that_changed_no_answer_is_not_mentioned(told):
    assert not GAP.search(told(SKIPPED, Counters(skipped=1)))


@pytest.mark.parametrize(
    ("family", "more"),
    [(SKIPPED, ("-v",)), (SKIPPED, ("--flat",)), (SKIPPED, ("--filter-func", "ip_rcv")), (UNKNOWN, ())],
)
def test_a_skipped_hop_is_told_to_those_who_look_at_hops_or_lack_a_verdict(told, family, more):
    text = told(family, Counters(skipped=1), *more)
    assert "INCOMPLETE" in text and "The path of 1 packet may lack hops" in text
