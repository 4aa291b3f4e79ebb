"""The names that a stream's NAMES records give. Those that keep coming are bounded."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from pktrace.model import Process

K = TypeVar("K")
V = TypeVar("V")


class Recent(dict[K, V]):
    """Forgets its older half when it is full."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self._limit:
            for old in list(self)[: self._limit // 2]:
                del self[old]
        self[key] = value
        return value


class Traced(NamedTuple):
    name: str
    returns: str = "void"
    program_id: int = 0


class Tables:
    def __init__(self) -> None:
        self.functions: dict[int, Traced] = {}
        self.reasons: dict[int, str] = {}
        self.enums: dict[str, dict[int, str]] = {}
        self.symbols: dict[int, str] = {}
        self.namespaces: Recent[int, str] = Recent(1 << 16)  # by cookie
        self.owners: Recent[int, Process] = Recent(1 << 14)  # by socket inode
        self.rules: Recent[str, str] = Recent(1 << 14)

    def add(self, tables: dict[str, dict[str, Any]]) -> None:
        for key, (name, returns, *program) in tables.get("functions", {}).items():
            self.functions[int(key)] = Traced(str(name), str(returns), *map(int, program[:1]))
        for key, name in tables.get("reasons", {}).items():
            self.reasons[int(key)] = str(name)
        for key, values in tables.get("enums", {}).items():
            self.enums[key] = {int(value): str(name) for value, name in values.items()}
        for key, name in tables.get("symbols", {}).items():
            self.symbols[int(key)] = str(name)
        for key, name in tables.get("namespaces", {}).items():
            self.namespaces.keep(int(key), str(name))
        for key, (pid, comm) in tables.get("sockets", {}).items():
            self.owners.keep(int(key), Process(int(pid), str(comm)))
        for key, text in tables.get("rules", {}).items():
            self.rules.keep(key, str(text))

    def function(self, number: int) -> Traced:
        return self.functions.get(number) or Traced(f"function-{number}")

    def function_at(self, address: int) -> str | None:
        """`ip_rcv_core.isra.0+0x1f/0x90 [module]` is in ip_rcv_core."""
        symbol = self.symbols.get(address)
        return symbol.partition("+")[0].partition(".")[0] if symbol else None
