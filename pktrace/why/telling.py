"""The steps and the path's answers, as text and as JSON."""

from __future__ import annotations

from collections import Counter

from pktrace.output.formats.json_lines import plain
from pktrace.output.safe import printable
from pktrace.why.attempt import Step
from pktrace.why.path import Path, Route, Sizes
from pktrace.why.sockets import CONNECTED, ERROR, EXPIRED, SILENT, Answer
from pktrace.words import endpoint, span


def step_text(step: Step) -> str:
    outcome = step.text if step.ok else f"FAILED: {step.text}"
    return printable(f"{step.step:8} {span(step.duration_ns):>7}  {step.subject}: {outcome}") + "\n"


def step_record(step: Step) -> dict[str, object]:
    return {"type": "step", **step._asdict()}


def path_record(path: Path) -> dict[str, object]:
    fields = {
        name: plain(tuple(value) if isinstance(value, list) else value) for name, value in vars(path).items()
    }
    return {"type": "path", **fields}


def _said(answer: Answer) -> str:
    if answer.kind == ERROR:
        return f"{answer.sender or 'this host'}: {answer.text.lower()}"
    return "no answer" if answer.kind == SILENT else answer.kind


def _route_text(route: Route) -> str:
    hops = [each.sender or "*" for each in route.hops if each.kind in (EXPIRED, SILENT)]
    while hops and hops[-1] == "*" and route.end.kind != CONNECTED:
        hops.pop()
    way = " > ".join([*hops[:12], *["..."] * (len(hops) > 12), _said(route.end)])
    return f"from port {route.source_port}: {way}" if route.source_port else way


def _sizes_text(sizes: Sizes) -> str:
    if not sizes.smallest_lost:
        return f"{sizes.own} bytes pass, the most that this host sends"
    told = f", as {sizes.error.sender} says" if sizes.error else ", and no error says so"
    return f"{sizes.largest} bytes pass, and {sizes.smallest_lost} do not{told}"


def path_text(path: Path) -> str:
    rows = []
    if path.attempts:
        counts = Counter(map(_said, path.attempts)).most_common()
        rows.append(("ports", ", ".join(f"{number} {what}" for what, number in counts)))
    rows += [("hops", _route_text(each)) for each in path.routes]
    rows.append(("ping", _said(path.ping) if path.ping else "not sent: it needs root here, or time ran out"))
    rows += [("size", _sizes_text(path.sizes))] if path.sizes else []
    lines = [
        f"The path to {endpoint(path.address, path.port)}",
        *(f"  {name:6} {text}" for name, text in rows),
    ]
    return "".join(f"{printable(line)}\n" for line in lines)
