"""What a recording comes to, as the text that the corpus keeps."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pktrace.findings.engine import Engine
from pktrace.model import Call, Conclusion, Family, Summary, spoken
from pktrace.output.text.conversations import conversations_text
from pktrace.output.text.findings import MAX_LISTED, finding_text, findings_text
from pktrace.output.text.layout import indented, rule_lines
from pktrace.session.events import read_events

FOLDER = Path(__file__).with_name("recordings")
LOSSES = ("dropped", "failed")


class Replay(NamedTuple):
    verdicts: list
    conclusion: Conclusion

    def gist(self):
        """Without what changes from run to run: ports, times, counts and the healthy packets' ways."""
        lines = {_title(each) for each in self.verdicts if each.kind in ("dropped", "failed", "unknown")}
        lines |= {f"finding {_cause(each)} in {_namespace(each)}" for each in self.conclusion.findings}
        lines |= {f"note {_cause(each)} in {_namespace(each)}" for each in self.conclusion.notes}
        return sorted(lines)

    def is_whole(self):
        """One that was badly cut from a shared trace lacks packets, or the name of a drop's namespace."""
        places = [each.netns for each in self.verdicts if each.kind in LOSSES]
        return bool(self.verdicts) and all(place and not place.isdigit() for place in places)


def replay(path):
    verdicts, engine = [], Engine()
    for event in read_events(str(path)):
        if isinstance(event, Summary):
            return Replay(verdicts, engine.conclude(event))
        engine.handle(event)
        if isinstance(event, Call):
            verdicts.append(event.verdict)
        elif isinstance(event, Family) and not event.waiting:
            verdicts += [packet.verdict for packet in event.packets]
    raise AssertionError(f"{path} has no summary")


def _cause(each):
    return "/".join(filter(None, (each.cause, each.subcause)))


def _namespace(each):
    return spoken(each.netns)


def _title(verdict):
    title = f"{verdict.kind} {_cause(verdict)} in {_namespace(verdict)}"
    if verdict.kind == "dropped":
        title += f", {verdict.reason or 'no reason'} at {verdict.function}"
    marks = [name for name in ("inferred", "routine", "unread", "untraced") if getattr(verdict, name)]
    return ", ".join((title, *marks))


def _verdict_text(verdict):
    lines = [
        verdict.headline,
        verdict.explanation,
        *(rule_lines(verdict.rule, 999, "") if verdict.rule else ()),
    ]
    lines += [f"check: {verdict.check}"] if verdict.check else []
    return f"{_title(verdict)}\n" + "".join(f"      {line}\n" for line in lines if line)


def verdicts_text(replayed):
    counts = Counter(map(_verdict_text, replayed.verdicts))
    return "".join(f"{count:4} {text}" for text, count in sorted(counts.items()))


def conclusion_text(replayed):
    """With the findings that a screen has no room for."""
    conclusion = replayed.conclusion
    unlisted = "".join(map(finding_text, conclusion.findings[MAX_LISTED:]))
    return indented(conversations_text(conclusion) + findings_text(conclusion) + unlisted, "  ")


def texts(group, replays):
    """The content of each of a group's files, by its path."""
    return {
        FOLDER / f"{group}.{kind}": "\n".join(f"== {name}\n{text(each)}" for name, each in replays.items())
        for kind, text in (("verdicts", verdicts_text), ("findings", conclusion_text))
    }
