"""--html, driven in Chromium through its DevTools pipe."""

import io
import json
import os
import re
import select
import signal
import socket
import subprocess
from dataclasses import replace

import pytest

from pktrace.findings.engine import Engine
from pktrace.model import (
    Change,
    Conclusion,
    Conversation,
    Family,
    Finding,
    HostNamespace,
    Leg,
    Notice,
    Process,
    Spent,
    Step,
    Stop,
    Tick,
    Way,
)
from pktrace.output.html.ladder import ladder
from pktrace.output.html.output import HtmlOutput
from tests.unit import builders as b
from tests.unit.test_transfers import DOWNLOAD

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --remote-debugging-pipe"""
PATIENCE_SECONDS = 120


class Browser:
    def __init__(self, pipe):
        self.events = []
        self._pipe = pipe
        self._unread = b""
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._pipe], [], [], PATIENCE_SECONDS)[0], "Chromium does not answer"
            data = self._pipe.recv(65536)
            assert data, "Chromium has gone"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._receive()):
            pass
        return message["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)")

    def click(self, selector):
        self.run(f"document.querySelector({selector!r}).dispatchEvent(new Event('click'))")

    def search(self, words):
        self.run("document.getElementById('search').select()")
        self.call("Input.insertText", text=words)

    def box(self, selector):
        return self.run(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")

    def is_in_view(self, selector):
        """Whether its middle is inside the window, and not covered by anything but itself."""
        box = self.box(selector)
        there = f"document.elementFromPoint({box['x'] + box['width'] / 2}, {box['y'] + box['height'] / 2})"
        return self.run(f"document.querySelector({selector!r}).contains({there})")

    def listed(self):
        return [int(text) for text in self.texts("#packets td:first-child")]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags.append(f"--user-data-dir={tmp_path_factory.mktemp('profile')}")
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    ours, theirs = socket.socketpair()
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", b.program("chromium"), *flags]
    with (
        ours,
        subprocess.Popen(command, stdin=theirs, stderr=subprocess.DEVNULL, start_new_session=True) as child,
    ):
        theirs.close()
        try:
            yield Browser(ours)
        finally:
            os.killpg(child.pid, signal.SIGKILL)


@pytest.fixture
def show(browser, tmp_path):
    def opened(events, **options):
        path = tmp_path / "trace.html"
        with path.open("w", encoding="ascii") as stream:
            b.play(HtmlOutput(stream, **options), events)
        browser.open(path)
        return browser

    yield opened
    assert browser.seen("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening") == []
    assert len(browser.seen("Network.requestWillBeSent")) == 1, "the page is all there is to load"


def mixed():
    cloned = Family([b.packet(1, "client -: tcp_connect", b.SPLIT), b.packet(2, parent=1, relation="clone")])
    return b.trace(cloned, b.dropped(3), b.dropped(4), b.family(5, flow=b.DNS))


def test_the_page_opens_on_the_paths_and_the_first_drop(show):
    page = show(mixed())

    assert page.texts("#summary")[0].startswith("5 packets, 2 dropped.")
    assert page.texts("svg .heading title") == ["client", "router", "server"]
    assert page.texts(".route.bad :is(.number, .what, small)") == ["2", "dropped: firewall-rule", "in router"]
    assert "handle 7: tcp dport 80 drop" in page.texts("#story")[0]
    assert page.texts("#hops .bad .wide") == ["nf_hook_slow"]
    cross = page.run("const box = document.querySelector('.cross').getBBox(); box.x + box.width / 2")
    lane = "[...document.querySelectorAll('svg text')].find((node) => node.firstChild.data === 'left')"
    assert cross == float(page.run(f"{lane}.getAttribute('x')"))


def test_the_list_is_narrowed_by_words_by_drops_and_by_a_path(show):
    page = show(mixed())

    page.search("UDP :53")
    assert page.listed() == [5]
    page.search("nft_do_chain")
    assert page.listed() == [3, 4]
    page.search(" ")
    page.click(".route.good")
    assert page.listed() == [2, 5]
    page.click(".route.good")
    page.run("document.getElementById('drops').click()")
    assert page.listed() == [3, 4]


def test_a_packet_opens_with_its_hops_and_leads_to_its_relatives(show):
    page = show(mixed())

    page.click("#packets [data-id='2']")
    page.run("document.getElementById('every-hop').click()")
    assert page.texts("#hops .wide") == [hop.function for hop in b.packet().hops]
    page.click("#story a")
    assert page.texts("#title")[0].startswith("#1 ")


def test_hostile_names_stay_text(show):
    page = show([b.header(b.HOSTILE), Notice(b.HOSTILE), *b.trace(b.hostile_family(), remarks=[b.HOSTILE])])

    assert page.texts("img") == []
    for selector in ("#headers", "#warnings", "#paths", "#packets", "#story", "#hops"):
        (text,) = page.texts(selector)
        assert "</script><img src=x" in text
        assert b.controls(text) == set()


def test_a_full_page_says_so_counts_every_path_and_has_room_for_a_late_drop(show):
    page = show(b.trace(*map(b.family, range(1, 101)), b.dropped(101)), max_bytes=40_000)

    listed = page.listed()
    assert listed[-1] == 101
    assert f"lacks {101 - len(listed)} packets, 0 of them dropped" in page.texts("#warnings")[0]
    assert page.texts(".route.good :is(.number, .what)") == ["100", "delivered"]


def test_asking_for_the_next_hop_is_listed_and_not_drawn_and_a_warning_comes_once(show):
    page = show(b.trace(b.family(1), b.solicitation(2, 1), Notice("Lost."), remarks=["Lost."]))

    assert (page.listed(), page.texts(".route .number")) == ([1, 2], ["1"])
    assert page.texts("#paths-note") == ["Click one to list its packets."]
    assert page.texts("#warnings li") == ["Lost."]


def test_an_empty_trace_says_so(show):
    assert show(b.trace()).texts("#paths-note") == ["No packet matched the filter."]


def test_the_size_is_bounded_even_if_every_packet_goes_another_way():
    families = [b.family(n, f"ns{n} dev{n}: function{n}", b.FIREWALLED) for n in range(3000)]
    stream = io.StringIO()

    output = b.play(HtmlOutput(stream, max_bytes=100_000), b.trace(*families))

    b.play(HtmlOutput(empty := io.StringIO()), b.trace())
    assert len(empty.getvalue()) < 30_000 and len(stream.getvalue()) - len(empty.getvalue()) < 101_000
    assert output.left_out == 3000 - len(re.findall('"time":', stream.getvalue())) > 0


def test_routine_drops_are_no_alarm_and_a_rewrite_has_its_author(show):
    rewrite = Change(3, "rewrite", b.WEB, b.DNS, "conntrack-entry")
    page = show(b.trace(b.routine(1), b.dropped(2, changes=(rewrite,))))

    assert page.texts(".route.plain :is(.number, .what)") == ["1", "dropped (routine)"]
    assert "by its connection's existing entry" in page.texts("#story")[0]
    page.run("document.getElementById('drops').click()")
    assert page.listed() == [2]


def test_failed_calls_are_listed_with_their_repeats_counted(show):
    trials = [b.call(routine=True, process=Process(1, f"{b.HOSTILE}{number}")) for number in range(30)]
    page = show(b.trace(*trials, b.call(), b.call()))

    assert page.texts("#calls .bad") == [
        "14:02:07.113204  connect() by curl[812] failed with ENETUNREACH: TCP to 10.0.2.2:80, and 1 like it"
    ]
    assert "check: ip route" in page.texts("#calls p")
    assert "The page lacks 11 failed calls of other types." in page.texts("#warnings li")


def way(direction, places, fate="delivered", what=""):
    stops = (Stop("node1", *place.split(" ", 2)) for place in places.split(" > "))
    return Way(direction, what, 1, tuple(stops), fate)


def conversation(*ways, number=1, flow=b.WEB, **fields):
    """With a packet on each way, a second after the one before."""
    steps = tuple(Step(n + 1, n * 10**9, 1000, w.direction, w.what, w.fate) for n, w in enumerate(ways))
    fields = {
        "packets": len(ways),
        "retransmissions": 0,
        "time_ns": b.START_NS,
        "duration_ns": 10**9,
        **fields,
    }
    return Conversation(number, flow, "never-connected", ways=ways, steps=steps, **fields)


def concluded(events, findings=(), conversations=(), caveats=()):
    events[-1].conclusion = Conclusion(findings, conversations, len(conversations), caveats)
    return events


THERE = way("there", "client eth0 > router left DNAT to 10.0.2.2:80 > router right > server eth0", what="SYN")
LOST_REPLY = way("back", "server eth0 > router right", "dropped", "SYN-ACK")


def test_the_page_leads_with_the_findings_and_the_ladder_of_the_first(show):
    rule = b.FIREWALLED.rule
    findings = [
        Finding(
            "firewall-rule", "router", "Replies were dropped", "Why.", "nft list", rule, 4, (2, 99), (2,)
        ),
        Finding("dns-error", "server", "A query was refused", packets=1, conversations=(1,)),
    ]
    talks = [conversation(THERE, flow=b.DNS), conversation(THERE, LOST_REPLY, number=2, packets=9)]
    page = show(concluded(b.trace(b.dropped(1), b.dropped(2)), findings, talks))

    assert page.texts("h1") == ["2 findings"]
    assert page.texts("#findings h3") == ["Replies were dropped", "A query was refused"]
    assert page.is_in_view("#findings h3")
    assert page.texts("#findings code") == [
        "inet fw, chain forward > web, handle 7: tcp dport 80 drop",
        "nft list",
    ]
    assert page.texts("#findings li:first-child a") == ["#2", "show the conversation"]
    assert page.texts("#title")[0].startswith("#2 ")
    assert page.texts("#ladder .heading title") == ["client", "router", "server"]
    assert "DNAT to 10.0.2.2:80" in page.texts("#ladder .plain title")
    assert page.texts("#ladder .what") == ["→ SYN", "1.00 s later", "← SYN-ACK"]
    assert page.texts("#ladder .rung .number") == ["0", "1.00 s"]
    assert page.texts("#ladder-note") == ["The first 2 of 9 packets."]
    cross, router = page.box("#ladder .cross"), page.box("#ladder .top .namespace:nth-child(2)")
    assert router["left"] < cross["left"] < cross["right"] < router["right"]

    page.click("#ladder .rung")
    assert page.texts("#title")[0].startswith("#1 ")
    page.click("#findings li:last-child a")
    assert page.texts("#ladder-title")[0].startswith("UDP ")


@pytest.mark.parametrize(
    ("events", "answer"),
    [
        (b.trace(b.family()), "No findings"),
        (b.trace(), "No findings, and no packets"),
        (b.trace(b.family(), complete=False), "No findings, but not everything could be judged"),
        (
            concluded(b.trace(b.family()), caveats=["One way."]),
            "No findings, but not everything could be judged",
        ),
    ],
)
def test_only_a_whole_and_healthy_trace_gets_the_all_clear(show, events, answer):
    page = show(events)
    assert page.texts("h1") == [answer]
    assert bool(page.texts("h1.good")) == (answer == "No findings")
    assert page.texts("#warnings li") == list(events[-1].conclusion.caveats)


@pytest.mark.parametrize(
    ("ways", "lanes", "rungs"),
    [
        ([THERE, LOST_REPLY], "client router server", [[0, 1, 2], [2, 1]]),
        ([way("there", "a x > r x", "dropped"), way("back", "r x > a x")], "a r", [[0, 1], [1, 0]]),
        (
            [way("there", "a x > r x > a x"), way("back", "a x > r x", "dropped")],
            "a r a",
            [[0, 1, 2], [2, 1]],
        ),
        (
            [way("there", "a x > r x > b x"), way("back", "b y > s y > a y")],
            "a r s b",
            [[0, 1, 3], [3, 2, 0]],
        ),
        ([way("there", "a lo"), way("back", "a lo")], "a a", [[0, 1], [1, 0]]),
        ([way("there", "a x", "sent"), way("back", "a x")], "a (server)", [[0, 1], [1, 0]]),
        (
            [way("there", "a x > b x"), way("back", "b x > a x", "sent")],
            "(client) a b",
            [[0, 1, 2], [2, 1, 0]],
        ),
    ],
    ids=["lost reply", "refused midway", "hairpin", "another way back", "loopback", "outbound", "inbound"],
)
def test_a_ladder_has_its_lanes_from_client_to_server(ways, lanes, rungs):
    laid_out = ladder(conversation(*ways))
    assert " ".join(lane.netns or f"({lane.beyond})" for lane in laid_out.lanes) == lanes
    assert [numbers for _, numbers in laid_out.rungs] == rungs


@pytest.mark.parametrize("chart", ["#paths", "#ladder"])
def test_a_wide_chart_opens_on_its_cross_and_keeps_its_labels_in_view(show, chart):
    places = [f"ns{number} eth0" for number in range(30)]
    drop = b.family(1, " | ".join(f"{place}: ip_rcv" for place in places), b.FIREWALLED)
    talk = conversation(way("there", " > ".join(places), "dropped", "SYN"))
    page = show(concluded(b.trace(drop), conversations=[talk]))
    page.run(f"document.querySelector('{chart}').scrollIntoView()")

    assert page.is_in_view(f"{chart} .cross")
    for left in (0, 1000, 10**6):
        page.run(f"document.querySelector('{chart}').scrollLeft = {left}")
        assert page.is_in_view(f"{chart} .bad .what")


def test_a_routine_drop_is_no_cross_on_the_ladder(show):
    *events, summary = b.trace(b.family(1, flow=b.DNS), b.routine(2, flow=b.DNS))
    summary.conclusion = b.play(Engine(), events).conclude(summary)
    page = show([*events, summary])

    assert page.texts("#ladder .plain small") == ["#2 routine drop"]
    assert (page.texts("#ladder .cross"), len(page.texts("#ladder .end"))) == ([], 2)


def test_the_hosts_namespace_is_called_host(show):
    host = HostNamespace("4026531840")
    talk = conversation(Way("there", "", 1, (Stop("node1", host, "lo"),), "delivered"))
    page = show(concluded(b.trace(b.family(1, (Leg(host, "lo", 0, ("ip_rcv",)),))), conversations=[talk]))

    assert set(page.texts(".heading title")) == {"host"}
    assert page.texts("#hops td")[0] == "host lo"


def test_hostile_findings_and_conversations_stay_text(show):
    evil = b.HOSTILE
    finding = Finding(evil, evil, evil, evil, evil, b.hostile_family().packets[0].verdict.rule)
    talk = conversation(Way("there", evil, 1, (Stop(evil, evil, evil, evil),), evil), client=Process(1, evil))
    page = show(concluded(b.trace(b.family()), [finding], [talk], [evil]))

    assert page.texts("img") == []
    for selector in ("#findings", "#warnings", "#conversations", "#ladder", "head title"):
        (text,) = page.texts(selector)
        assert "</script><img src=x" in text
        assert b.controls(text) == set()


def test_a_transfer_has_its_time_as_a_bar_and_its_losses_under_its_progress(show):
    page = show(concluded(b.trace(b.family()), conversations=[DOWNLOAD, conversation(THERE, number=2)]))

    assert page.texts("#conversations .spent") == ["75% receive window", ""]
    assert page.texts("#figures")[0].endswith("4.0% resent")
    assert page.texts(".legend li")[1:] == ["24% loss recovery 1.9 s", "1.0% handshake 80 ms"]
    bar, window = page.box("#spent .bar"), page.box("#spent .spent-receive-window")
    assert window["width"] / bar["width"] == pytest.approx(0.75, abs=0.01)
    assert page.texts("figcaption") == ["← Sent by the server: 400 kB, 17 kB sent again"]
    chart, loss = page.box(".bytes"), page.box(".losses rect")
    assert (loss["right"] - chart["left"]) / chart["width"] == pytest.approx(6 / 8, abs=0.01)

    page.click("#conversations tr:last-child")
    assert page.texts("#figures, #spent, #progress") == ["", "", ""]


def test_every_share_of_the_time_has_a_colour_of_its_own(show):
    everything = conversation(THERE, time_spent_ns=dict.fromkeys(Spent, 10**9))
    page = show(concluded(b.trace(b.family()), conversations=[everything]))

    pieces = "[...document.querySelectorAll('#spent .bar span')]"
    colours = set(page.run(f"{pieces}.map((piece) => getComputedStyle(piece).backgroundColor)"))
    assert len(colours - {"rgba(0, 0, 0, 0)"}) == len(Spent)


def night():
    """A rule drops at 23:10 and at 01:10 on New Year's night, in a trace from 23:00 to 03:00."""
    start_ns, minute_ns = 1_798_758_000 * 10**9, 60 * 10**9
    drops = [b.dropped(number, flow=b.DNS) for number in (1, 2)]
    for minutes, family in zip((10, 130), drops):
        family.packets[0].time_ns = start_ns + minutes * minute_ns
    header, *rest, summary = b.trace(*drops)
    events = [replace(header, time_ns=start_ns), *rest, Tick(start_ns + 240 * minute_ns)]
    engine = Engine()
    b.play(engine, events)
    return [*events, replace(summary, conclusion=engine.conclude(summary))]


def test_the_time_line_marks_each_occurrence_and_a_night_has_its_dates(show):
    page = show(night())

    assert page.texts("#period") == ["2026-12-31 23:00:00 to 2027-01-01 03:00:00 UTC"]
    assert [text for text in page.texts(".scale time") if "-" in text] == [
        "2026-12-31\n23:00",
        "2027-01-01\n00:00",
    ]
    assert [text[:16] for text in page.texts("#packets td:nth-child(2)")] == [
        "2026-12-31 23:10",
        "2027-01-01 01:10",
    ]
    track = page.box(".finding .track")
    for mark, minutes in ((".mark", 10), (".mark + .mark", 130)):
        box = page.box(mark)
        assert box["x"] + box["width"] / 2 == pytest.approx(
            track["x"] + track["width"] * minutes / 240, abs=2
        )
    page.click(".when.finding")
    assert "2026-12-31 23:10:00 to 2027-01-01 01:10:00" in page.texts("#findings li:focus")[0]


def test_a_short_trace_has_its_date_once(show):
    page = show(mixed())
    assert re.match(r"\d{4}-\d\d-\d\d ", page.texts("#period")[0])
    assert not any("-" in text for text in page.texts("#packets td:nth-child(2)"))
