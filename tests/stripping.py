"""What --light would have said of the packets in a full recording. It needs no kernel."""

import re
from array import array
from bisect import bisect_left

from pktrace import abi
from pktrace.findings.engine import Engine
from pktrace.model import Call, Family, Summary
from pktrace.packets.gather import Gathered
from pktrace.packets.logs import Extras, each_note
from pktrace.packets.pipeline import Pipeline
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Names, Start
from pktrace.subsystems.core.skb import CONSUME
from pktrace.subsystems.framework.declarations import DROP
from pktrace.subsystems.framework.light import LightSet

# A full trace leaves out the hop of the tracepoint that fires in this function, and a light one has it.
FIRES_TRACEPOINT = {"__netif_receive_skb_core": "netif_receive_skb"}
_DURATION = re.compile(r"[\d.]+ (µs|ms|s)\b")  # from one hop to another, and those may be others


class Stripper:
    """A stage after the first, which takes out the hops that a light trace does not have."""

    def __init__(self, light_of):
        self._light_of = light_of
        self._traced, self._numbers, self._hops_kept = {}, {}, {}

    def feed(self, item):
        if isinstance(item, Start):
            return [item._replace(names=self._names(item.names), light=True)]
        if isinstance(item, Names):
            return [self._names(item)]
        if isinstance(item, Gathered):
            return [item._replace(families=[list(map(self._log, logs)) for logs in item.families])]
        return [item]

    def _names(self, names):
        if not names.functions:
            return names
        self._traced |= names.functions
        numbers = {traced.name: number for number, traced in self._traced.items()}
        light = self._light_of(frozenset(numbers))
        # A recording does not say which functions have the signature of a hook, so this set is the smaller.
        self._numbers = {
            number: numbers[FIRES_TRACEPOINT[name]] if name in FIRES_TRACEPOINT else number
            for number, (name, _, program) in self._traced.items()
            if name in light or name in FIRES_TRACEPOINT or program or name in (DROP, CONSUME)
        }
        return names._replace(functions={number: self._traced[number] for number in self._numbers.values()})

    def _log(self, full):
        if full.first_hop:
            return full
        log = type(full).__new__(type(full))
        for name in full.__slots__:
            setattr(log, name, getattr(full, name))
        functions, lengths = full.functions(), full.lengths()
        kept = [
            at for at, number in enumerate(functions) if number in self._numbers or log.ending == abi.END_CALL
        ]
        self._hops_kept[log.id] = kept
        steps = ((self._numbers.get(functions[at], functions[at]), lengths[at]) for at in kept)
        log.steps = array("H", [word for step in steps for word in step]).tobytes()
        log.offsets = [full.offsets[at] for at in kept]
        log.parent_hop = bisect_left(self._hops_kept.get(log.parent, ()), log.parent_hop)
        log.notes, log.headers = _notes(full.notes, kept), _notes(full.headers, kept)
        log.extras = _sample(full.extras) if full.extras else None
        return log


def _sample(extras):
    """That of its socket, which is the only detail that does not belong to a hop."""
    samples = [each[abi.DETAIL_TCP] for each in extras.details.values() if abi.DETAIL_TCP in each]
    return Extras({}, {0: {abi.DETAIL_TCP: samples[0]}}) if samples else None


def _notes(notes, kept):
    result = []
    for kind, hops, at in each_note(notes, 0):
        note = abi.NOTE.read(notes, at)
        whole, now = bytearray(notes[at : at + 8 * note.words]), bisect_left(kept, hops)
        whole[2:4] = now.to_bytes(2, "little")
        if kind == abi.NOTE_RESULT:
            whole[4:8] = bisect_left(kept, abi.RESULT_NOTE.read(notes, at).hop).to_bytes(4, "little")
        if kind == abi.NOTE_PLACE:  # of those before one hop, only the last would have been seen
            result = [each for each in result if each[:2] != (kind, now)]
        result.append((kind, now, whole))
    return b"".join(whole for _, _, whole in result)


def light_of(attached):
    light = LightSet(attached)
    return {name for name in attached if name in light}


def events_of(path, *, light, light_of=light_of):
    pipeline = Pipeline()
    if light:
        pipeline._stages.insert(1, Stripper(light_of))
    with RecordingReader(str(path)) as reader:
        for _, record in reader.records():
            yield from pipeline.feed(record)
    yield from pipeline.finish()


def answers(events):
    """Everything that --light must leave as it is. Only a drop's `function` is more than the last hop."""
    found, engine = {}, Engine()
    for event in events:
        if isinstance(event, Summary):
            conclusion = engine.conclude(event)
            found["findings"] = [
                (
                    each.cause,
                    each.netns,
                    _DURATION.sub("", each.headline),
                    each.check,
                    each.rule,
                    each.packets,
                )
                for each in (*conclusion.findings, *conclusion.notes)
            ]
            found["outcomes"] = [each.outcome for each in conclusion.conversations]
            continue
        engine.handle(event)
        if isinstance(event, Call):
            found["call", event.time_ns] = event.verdict
        for packet in event.packets if isinstance(event, Family) else ():
            verdict = packet.verdict
            verdict = verdict if verdict.kind == "dropped" else verdict._replace(function=None)
            changes = [change._replace(hop=0) for change in packet.changes if change.kind != "mark"]
            found[packet.id, event.waiting] = verdict, packet.parent, packet.relation, packet.links, changes
    return found


def differences(path, light_of=light_of):
    """Give a cached `light_of` for many recordings."""
    full, light = (answers(events_of(path, light=each, light_of=light_of)) for each in (False, True))
    return {key: (full.get(key), light.get(key)) for key in full | light if full.get(key) != light.get(key)}
