"""Which of the subsystems' rules and causes a replay reaches, and where two rules compete."""

import contextlib
from collections import defaultdict
from unittest import mock

from pktrace.packets import drops
from pktrace.subsystems.framework.rules import RULES
from tests.corpus.replay import LOSSES


def name_of(rule):
    return f"{rule.test.__module__.rpartition('.')[2]}.{rule.test.__name__}"


def key_of(name, subcause):
    return "/".join(filter(None, (name, subcause)))


class Coverage:
    def __init__(self):
        self.rules = set()  # that gave a verdict
        self.causes = set()  # of the final verdicts, since a review may replace what a rule has said
        self.ties = set()  # rules of one rank that answered for the same packet

    def add(self, verdicts):
        self.causes.update(key_of(each.cause, each.subcause) for each in verdicts if each.kind in LOSSES)

    @contextlib.contextmanager
    def watching(self):
        diagnose = drops.diagnose

        def watched(case, tables):
            answering = defaultdict(list)
            with mock.patch.object(drops, "RULES", [self._silenced(rule, answering) for rule in RULES]):
                diagnose(case, tables)
            self.rules.update(answering[min(answering)][:1] if answering else ())
            self.ties.update(tuple(names) for names in answering.values() if len(names) > 1)
            return diagnose(case, tables)

        with mock.patch.object(drops, "diagnose", watched):
            yield

    @staticmethod
    def _silenced(rule, answering):
        """It notes that it would answer, and lets the next be asked."""

        def test(case):
            if rule.test(case):
                answering[rule.rank].append(name_of(rule))

        return rule._replace(test=test)
