"""Figures on disk, one file for each kernel and tracer, so that a slow peer is measured once."""

from __future__ import annotations

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Result:
    tracer: str
    kernel: str = field(default_factory=lambda: os.uname().release)
    date: str = field(default_factory=lambda: time.strftime("%Y-%m-%d"))
    version: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


class Store:
    def __init__(self, folder: Path, series: str) -> None:
        self.folder = folder
        self.series = series

    def save(self, result: Result) -> None:
        path = self._path(result.tracer)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps(asdict(result), indent=1) + "\n")
        draft.replace(path)

    def load(self, tracer: str) -> Result | None:
        path = self._path(tracer)
        return Result(**json.loads(path.read_text())) if path.exists() else None

    def forget(self, tracer: str) -> None:
        self._path(tracer).unlink(missing_ok=True)

    def _path(self, tracer: str) -> Path:
        return self.folder / f"{self.series}-{tracer}.json"
