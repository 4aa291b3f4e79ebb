"""Puts the questions that verdicts need to the host, in a thread of its own so that the ring never waits.

The logs of drops make a detour through here. The subsystems' rules run on them, what they ask is answered,
and the answers enter the stream ahead of the logs. The analysis runs the same rules, and finds them there.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Callable, TypeVar

from pktrace import abi, typed
from pktrace.collect.queries import rules
from pktrace.collect.queries.budget import Budget
from pktrace.config.changes.history import History
from pktrace.kernel import namespaces
from pktrace.kernel.host import yielding_the_cpu
from pktrace.model import Event, Family
from pktrace.packets.builder import Builder
from pktrace.packets.gather import Gathered, RuleMet
from pktrace.packets.logs import Log
from pktrace.packets.surroundings import Recorded, answer_key
from pktrace.packets.tables import Recent, Tables
from pktrace.stream.records import SURVEY, Names, Order, Start, Survey, read_rule, rule_key
from pktrace.subsystems.framework.case import Place
from pktrace.subsystems.framework.declarations import QUESTIONS, Question
from pktrace.subsystems.netfilter.nftables import Unread

T = TypeVar("T")
FRESH_SECONDS = 1.0  # after that, a question is put again
RuleCheck = Callable[[int, int], int]  # from a rule's digest and handle to its number, or 0 if it changed


@contextlib.contextmanager
def _inside(inode: int | None) -> Iterator[None]:
    """Raises OSError if the namespace is gone."""
    with namespaces.entered(namespaces.Directory().path(inode or 0) or "", inode or 0):
        yield


def _was_delivered_to_tcp(event: Event) -> bool:
    if not isinstance(event, Family):
        return False
    verdict = event.packets[0].verdict
    return verdict.kind == "delivered" and verdict.socket is not None and verdict.socket.proto == "tcp"


class _Live(Recorded):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        self._asked_at: Recent[str, float] = Recent(4096)
        self.unsent: dict[str, Any] = {}
        self.questions = 0

    @property
    def version(self) -> int:
        return super().version + int(time.monotonic() / FRESH_SECONDS * 4)

    def answer(self, place: Place, question: Question[T], arguments: Sequence[object]) -> T | None:
        key = answer_key(place, question, arguments)
        self.questions += 1
        if time.monotonic() - self._asked_at.get(key, -FRESH_SECONDS) >= FRESH_SECONDS:
            content = None
            with contextlib.suppress(OSError), _inside(place.netns_inode):
                content = typed.plain(question.ask(*arguments))
            self._asked_at.keep(key, time.monotonic())
            if self._tables.answers.get(key) != content:
                self.unsent[key] = content
                self._tables.add(Names(answers={key: content}))
        return super().answer(place, question, arguments)


class HostQueries:
    """Gets the stream's names, and those of its events that concern drops."""

    def __init__(
        self, start: Start, position: RuleCheck, budget: Budget, history: History | None = None
    ) -> None:
        self._tables = Tables()
        self._live = _Live(self._tables)
        self._builder = Builder(0, 1, self._tables, self._live)
        self._builder.feed(start)
        self._position, self._budget, self._history = position, budget, history
        self._parts: Recent[int, list[Log]] = Recent(1024)
        self._inodes: Recent[int, int] = Recent(4096)  # by cookie
        self._rules = rules.Listings()
        self._tried: Recent[str, float] = Recent(4096)
        self._surveys: deque[Survey] = deque(maxlen=32)  # without their content
        self.has_lacked_time = False
        self.was_delivered = False  # the latest log's packet was, to TCP, and there was nothing to ask

    def learn(self, names: Names) -> None:
        self._tables.add(names)

    def forget_namespace(self, cookie: int) -> None:
        self._tables.forget_namespace(cookie)

    def consider(self, event: bytes, kind: Hashable = None) -> Names | None:
        """What the stream should say ahead of this event. The time is charged to its `kind`."""
        if event[0] == abi.EVENT_NAMESPACE:
            announced = abi.NAMESPACE_EVENT.read(event)
            self._inodes.keep(announced.cookie, announced.inode)
        elif event[0] in (abi.EVENT_RULE, abi.EVENT_NEW_RULE):
            self._builder.feed(RuleMet(event))
            return self._read_rule(event, kind)
        elif event[0] == abi.EVENT_PACKET:
            return self._judge(Log(event, 0, len(event)), kind)
        return None

    def obey(self, order: Order) -> Names | None:
        """The answer to a question of the analysis, which knows a namespace only by its name."""
        if order.question == SURVEY:
            return self._survey(order)
        cookies = (
            cookie for cookie, name in reversed(self._tables.namespaces.items()) if name == order.netns
        )
        inode = int(order.netns) if order.netns.isdecimal() else self._inodes.get(next(cookies, 0))
        if (question := QUESTIONS.get(order.question)) and self._has_time(order.question):
            with self._budget.spending(order.question), contextlib.suppress(OSError), _inside(inode):
                return Names(answers={order.key: typed.plain(question.ask(*order.arguments))})
        return None

    def _survey(self, order: Order) -> Names | None:
        """None if an earlier one will do. Without time for it, the analysis asks again at the end."""
        from pktrace.config.survey import survey

        since, *inodes = (each for each in order.arguments if isinstance(each, int))
        if any(each.covers(inodes, since) for each in self._surveys) or not self._budget.allows(SURVEY):
            return None
        with self._budget.spending(SURVEY), yielding_the_cpu():
            found = survey(inodes, [each for each in order.arguments if isinstance(each, str)], self._history)
        self._surveys.append(found._replace(asked=[*found.asked, *found.namespaces], namespaces={}))
        return Names(survey=found)

    def _has_time(self, kind: Hashable) -> bool:
        is_allowed = self._budget.allows(kind)
        self.has_lacked_time |= not is_allowed
        return is_allowed

    def _judge(self, log: Log, kind: Hashable) -> Names | None:
        if log.ending == abi.END_NOT_YET:
            (self._parts.get(log.id) or self._parts.keep(log.id, [])).append(log)
            return None
        log.prepend(self._parts.pop(log.id, ()))
        events: Sequence[Event] = ()
        questions = self._live.questions
        if self._has_time(kind):
            with self._budget.spending(kind):
                events = self._builder.feed(Gathered([[log]]))
        self.was_delivered = questions == self._live.questions and any(map(_was_delivered_to_tcp, events))
        answers, self._live.unsent = self._live.unsent, {}
        return Names(answers=answers) if answers else None

    def _read_rule(self, event: bytes, kind: Hashable) -> Names | None:
        rule, table, chains = read_rule(event)
        key = rule_key(rule, table)
        is_due = time.monotonic() - self._tried.get(key, -FRESH_SECONDS) >= FRESH_SECONDS
        if not rule.handle or key in self._tables.rules or not is_due:
            return None
        try:
            if not self._has_time(kind):
                raise rules.Unreadable(Unread.NO_TIME)
            with self._budget.spending(kind):
                names = Names(rules={key: self._text(rule, table, chains)})
        except rules.Unreadable as error:
            self._tried.keep(key, time.monotonic())
            if self._tables.unread_rules.get(key) == error.why:
                return None
            names = Names(unread_rules={key: error.why})
        self._tables.add(names)
        return names

    def _text(self, rule: abi.RuleEvent, table: str, chains: Sequence[str]) -> str:
        with contextlib.suppress(OSError), _inside(self._inodes.get(rule.netns_cookie)):
            return self._rules.text(rule, table, chains, lambda: self._position(rule.generation, rule.handle))
        raise rules.Unreadable(Unread.NO_NAMESPACE)
