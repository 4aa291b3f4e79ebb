"""The firewall's evaluator against the kernel's own verdicts, on seeded random rulesets."""

import itertools
import random
import re
import subprocess
from collections import Counter
from dataclasses import replace

import pytest

from pktrace import model
from pktrace.config.firewall import listings
from pktrace.config.firewall.evaluator import Firewall
from pktrace.config.firewall.packet import Passage
from pktrace.model import Flow, reply_to
from tests.kernel.observer import Observer, Sent
from tests.kernel.rulesets import HOSTS, MARKS, PORTS, Iptables, Nft, address
from tests.kernel.support import on_one_cpu

KINDS = ("nft", "iptables-nft", "iptables-legacy")
WANTED = ("accept", "dnat", "snat", "mark")
SYN, SYN_ACK, SYN_FIN = 2, 18, 3
NAME = re.compile(r'comment "([^"]*)"')
EFFECTS = {"dnat": "dnat|redirect", "snat": "snat|masquerade", "mark": "meta mark set|j MARK|restore-mark"}
ENDING = "drop|reject|nat |redirect|masquerade"
SOURCE_PORTS = itertools.cycle(range(10000, 60000))


def address_type(text):
    return "local" if re.search(r"[.:]1$", text) else "unicast"


def named(step):
    return NAME.search(step.text)[1]


class Ruleset:
    def __init__(self, router, chance, kinds, version):
        self.router, common = router, (chance, version, 1 / len(kinds))
        makers = [Nft(*common) if kind == "nft" else Iptables(*common, kind[9:]) for kind in kinds]
        self.parts = {getattr(maker, "tool", "nft"): (maker, maker.chains()) for maker in makers}
        self.chains = {chain.label: chain for _, chains in self.parts.values() for chain in chains}
        self.rules = {rule.name: (chain, rule) for chain in self.chains.values() for rule in chain.rules}
        # Of chains with one priority the newest is first, and iptables-nft makes them anew at each load.
        for tool in sorted(self.parts, key=lambda tool: tool.endswith("-nft")):
            self.load(tool)

    def _run(self, command, text):
        with self.router.entered():
            result = subprocess.run(command, input=text, text=True, capture_output=True, timeout=120)
        assert result.returncode == 0, result.stderr

    def _for_nft_tables(self, verb):
        tables = dict.fromkeys(f"table {chain.family} {chain.table}" for chain in self.parts["nft"][1])
        return "".join(f"add {table}\n{verb} {table}\n" for table in tables)

    def load(self, tool, mended=None):
        maker, chains = self.parts[tool]
        if mended:
            chains = [
                replace(chain, rules=[mended if rule.name == mended.name else rule for rule in chain.rules])
                for chain in chains
            ]
        if tool == "nft":
            self._run(["nft", "-f", "-"], self._for_nft_tables("flush") + maker.text(chains))
        else:
            self._run([f"{tool}-restore"], maker.text(chains))

    def remove(self):
        for tool, (_, chains) in self.parts.items():
            if tool == "nft":
                self._run(["nft", "-f", "-"], self._for_nft_tables("delete"))
            else:
                bases = [chain for chain in chains if chain.hook]
                tables = itertools.groupby(bases, key=lambda chain: chain.table)
                empty = (
                    f"*{table}\n{''.join(f':{c.name} ACCEPT{chr(10)}' for c in own)}COMMIT\n"
                    for table, own in tables
                )
                self._run([f"{tool}-restore"], "".join(empty))


class Seen:
    """What the kernel did with one packet."""

    def __init__(self, observer, ruleset, sent):
        self.sent, self.ruleset = sent, ruleset
        self.length, self.log = observer.send(sent)
        self.begins, self.ends = self.of("begin"), self.of("end")
        self.has_passed = len(self.begins) == len(self.ends)
        self.rules = [entry.name for entry in self.of("rule")]
        self.state = next((entry.name for entry in self.of("state")), None)

    def of(self, *kinds):
        return [entry for entry in self.log if entry.kind in kinds]

    def dropper(self):
        """The rule, or else the base chain."""
        last = self.log[-1]
        if last.kind == "rule" and re.search("drop|reject", self.ruleset.rules[last.name][1].action, re.I):
            return last.name
        return self.of("base")[-1].name

    def passage(self, with_translations):
        sent, hooks = self.sent, tuple(entry.name for entry in self.begins)
        after = {entry.name: entry.flow for entry in reversed(self.ends)} if with_translations else {}
        oifs = [entry.oif for entry in self.begins if entry.oif]
        return Passage(
            sent.flow,
            after.get(hooks[0]),
            after.get("postrouting") or after.get("input"),
            hooks,
            iif=sent.origin or ("lo" if "prerouting" in hooks else None),
            oif=oifs[-1] if oifs else None,
            mark=sent.mark,
            state=self.state,
            tcp_flags=sent.flags,
            icmp_type=sent.icmp_type,
            icmp_code=0,
            length=self.length,
            address_type=address_type,
            ipsec_in=False,
            ipsec_out=False,
            ct_mark=None if sent.is_reply else 0,
            is_reply=sent.is_reply if self.state == "established" else None,
        )

    def dropped_by(self, texts):
        if self.has_passed:
            return None
        name, hook = self.dropper(), self.begins[-1].name
        if chain := self.ruleset.chains.get(name):
            return model.Rule(chain.family, chain.table, chain.name, policy=True, hook=hook)
        chain = self.ruleset.rules[name][0]
        [line] = [line for line in texts[chain.tool].split("\n") if f'comment "{name}"' in line]
        return model.Rule(chain.family, chain.table, chain.name, text=line.strip().split(" # ")[0], hook=hook)


def check_claims(walk, seen):
    if walk.verdict:
        assert (walk.verdict == "accept") == seen.has_passed
    if (end := walk.ended_by) and not seen.has_passed:
        assert seen.dropper() == (f"{end.tool} {end.table} {end.chain}" if end.policy else named(end))
        assert (walk.verdict == "reject") == ("reject" in (end.text or "").lower())
    entered = {entry.name for entry in seen.of("base", "chain")}
    ours = [
        chain for chain in walk.chains if f"{chain.tool} {chain.table} {chain.name}" in seen.ruleset.chains
    ]
    assert {f"{chain.tool} {chain.table} {chain.name}" for chain in ours} <= entered
    steps = [each.step for each in (*walk.marks, *walk.translations)] + walk.accepted_by
    assert {named(step) for step in steps if step.text} <= set(seen.rules)
    assert walk.mark.items() <= {entry.name: entry.mark for entry in seen.ends}.items()


def mendings(near, seen):
    """The rule with that condition made to fit the packet. nft prints some in other words."""
    chain, rule = seen.ruleset.rules[named(near.via or near.step)]
    maker, proto = seen.ruleset.parts[chain.tool][0], seen.sent.flow.proto
    if re.search(r" \. (tcp|udp) dport", near.condition):  # nft has joined two conditions
        return []
    if "vmap" in near.condition:
        return [replace(rule, action=value) for value in rule.values]
    for kind in (
        r" \. ",
        r"ct original|--ctorig",
        r"\bth dport|(tcp|udp|icmp|icmpv6) (.port|flags|type)|l4proto|protocol|nexthdr"
        r"|-p |--.?ports? |--tcp-|--icmp",
        r"fib |--(src|dst)-type",
        r"saddr|-s |--src-range",
        r"daddr|-d |--dst-range",
        r"[io]if|-[io] ",
        r"mark",
        r"ct st|ct dir|state ",
        r"length",
        r"ipsec|policy",
    ):
        if re.search(kind, near.condition):
            fitting = [each for each in rule.conditions if re.search(kind, each)]
            if len(fitting) != 1 or "map" in near.condition or "reject" in near.condition:
                return []
            others = [each for each in rule.conditions if each is not fitting[0]]
            if "l4proto" not in kind:
                return [replace(rule, conditions=others)]
            needs_ports = re.search(r":\d+$|--to-ports|th dport", rule.action)
            is_possible = not (needs_ports and "icmp" in proto)
            same = maker.protocol(proto)
            return [replace(rule, conditions=[same, *others])] if is_possible else []
    return []


def sent_again(seen, mended, observer):
    tool = seen.ruleset.rules[mended.name][0].tool
    seen.ruleset.load(tool, mended)
    again = Seen(
        observer, seen.ruleset, seen.sent._replace(flow=seen.sent.flow._replace(sport=next(SOURCE_PORTS)))
    )
    if len(seen.ruleset.parts) > 1:
        seen.ruleset.load(tool)
    return again


def is_next(late, seen, observer):
    """Without the earlier rule it matches, unless yet another drops the packet or translates it first."""
    _, first = seen.ruleset.rules[named(late.by)]
    again = sent_again(seen, replace(first, action="counter" if late.by.tool == "nft" else ""), observer)
    new = [seen.ruleset.rules[name][1] for name in again.rules if name not in seen.rules]
    return named(late.step) in again.rules or any(re.search(ENDING, rule.action, re.I) for rule in new)


def is_real(near, wanted, mended, seen, observer):
    again = sent_again(seen, mended, observer)
    if named(near.step) not in again.rules:
        return False
    if wanted == "accept":
        return len(again.ends) >= len(seen.begins)
    new = [seen.ruleset.rules[name][1] for name in again.rules]
    return any(re.search(EFFECTS[wanted], rule.action, re.I) for rule in new)


def random_packet(chance, version):
    proto = chance.choice(("tcp", "tcp", "udp", "udp", "icmp" if version == 4 else "icmpv6"))
    origin = chance.choice(("left", "left", "right", ""))
    side = 2 if origin == "right" else 1
    src = address(version, side, chance.choice(HOSTS) if origin else 1)
    dst = address(version, 3 - side, chance.choice((1, 1, *HOSTS)))
    flow = Flow(proto, src, next(SOURCE_PORTS), dst, None if "icmp" in proto else chance.choice(PORTS))
    mark = 0 if origin else chance.choice(MARKS)
    return Sent(origin, flow, chance.choice([SYN] * 9 + [SYN_FIN]), False, mark, chance.choice((0, 20)))


def reply(seen):
    last = seen.ends[-1] if seen.ends and seen.has_passed else None
    if not last or last.name != "postrouting" or last.oif == "lo" or seen.sent.is_reply:
        return None
    flow = last.flow
    back = flow._replace(src=flow.dst, dst=flow.src) if "icmp" in flow.proto else reply_to(flow)
    return Sent(last.oif, back, SYN_ACK, is_reply=True)


def compare(net, observer, kinds, version, seed, packets, mended):
    chance, counts = random.Random(f"{kinds} {version} {seed}"), Counter()
    ruleset = Ruleset(net.router, chance, kinds, version)
    with net.router.entered():
        texts = listings.read()
    firewall, claims, shadowed = Firewall(texts), [], []
    waiting = [random_packet(chance, chance.choice([version] * 6 + [4, 6])) for _ in range(packets)]
    while waiting:
        seen = Seen(observer, ruleset, waiting.pop())
        waiting += filter(None, [reply(seen)])
        blind = firewall.walk(seen.passage(with_translations=False))
        steered = firewall.walk(seen.passage(with_translations=True), seen.dropped_by(texts), seen.has_passed)
        try:
            assert steered.agrees
            check_claims(blind, seen)
            check_claims(steered, seen)
        except AssertionError:
            print(kinds, version, seed, seen.passage(True), *seen.log, *texts.values(), sep="\n")
            raise
        counts.update(packets=1, decided=bool(blind.verdict), dropped=not seen.has_passed)
        counts.update(translated=bool(steered.translations), marked=bool(steered.marks))
        counts.update(replies=seen.state == "established")
        if not seen.sent.is_reply:
            wanted = chance.choice(WANTED[1:]) if seen.has_passed else "accept"
            claims += [
                (near, wanted, seen) for near in steered.near_misses(wanted) if near.kind == "condition"
            ]
            shadowed += [(late, seen) for late in steered.shadowed(wanted)[:1]]
    for late, seen in shadowed[: mended // 2]:
        assert is_next(late, seen, observer), (kinds, version, seed, late, seen.log)
        counts.update(shadowed=1)
    chance.shuffle(claims)
    for near, wanted, seen in itertools.islice(
        (each for each in claims if mendings(each[0], each[2])), mended
    ):
        is_confirmed = any(is_real(near, wanted, rule, seen, observer) for rule in mendings(near, seen))
        if not is_confirmed:
            print(kinds, version, seed, seen.passage(True), *seen.log, *texts.values(), sep="\n")
        assert is_confirmed, (wanted, near)
        counts.update(near_misses=1)
    ruleset.remove()
    return counts


def compare_all(net, rounds, packets, mended):
    observer, counts = Observer(net), Counter()
    with on_one_cpu():
        for kinds, version, seed in rounds:
            counts += compare(net, observer, kinds, version, seed, packets, mended)
    print(dict(counts))
    assert counts["decided"] > 0.8 * counts["packets"]
    assert 0.2 < counts["dropped"] / counts["packets"] < 0.8
    assert counts["translated"] and counts["marked"] and counts["replies"]
    assert counts["near_misses"] > len(rounds) * mended / 2


@pytest.mark.quick_on("6.1")
def test_the_evaluator_agrees_with_the_kernel(net):
    compare_all(net, [([KINDS[0]], 6, 0), ([KINDS[1]], 4, 0), ([KINDS[2]], 4, 0)], packets=20, mended=1)


@pytest.mark.long
@pytest.mark.parametrize("kinds", [*([kind] for kind in KINDS), list(KINDS)], ids="+".join)
def test_the_evaluator_agrees_with_the_kernel_on_many_rulesets(net, kinds):
    rounds = [(kinds, version, seed) for seed in range(1, 5) for version in (4, 6)]
    compare_all(net, rounds, packets=50, mended=4)


@pytest.mark.quick_on("6.1")
def test_reading_starts_few_programs_and_takes_each_table_from_the_tool_that_wrote_it(net, monkeypatch):
    def read():
        started.clear()
        with net.router.entered():
            return listings.read()

    started, run_tool = [], listings.run_tool
    monkeypatch.setattr(listings, "run_tool", lambda *words: started.append(words[0]) or run_tool(*words))
    assert (read(), started) == ({}, [])

    # iptables-nft-save would list these as `-p udp -j DROP` and `-s 10.0.0.9/32 -j DROP`.
    by_hand = {
        "filter": ("0", "udp length 9 drop"),
        "raw": ("-300", "ip saddr 10.0.0.2-10.0.0.9 counter drop"),
    }
    chain = "table ip {} {{ chain OUTPUT {{ type filter hook output priority {}; {}; }}; }}\n"
    net.router.nft("".join(chain.format(table, *rest) for table, rest in by_hand.items()))
    net.router.run("iptables-nft -t mangle -A OUTPUT -p tcp --dport 20:30 -j DROP")
    texts = read()
    assert sorted(texts) == ["iptables-nft", "nft"] and len(started) == 2
    assert all(rule in texts["nft"] for _, rule in by_hand.values()) and "mangle" not in texts["nft"]
    assert re.findall(r"(?m)^[*-].*", texts["iptables-nft"]) == [
        "*mangle",
        "-A OUTPUT -p tcp -m tcp --dport 20:30 -j DROP",
    ]

    monkeypatch.setattr(listings, "LARGEST", 50)
    walk = Firewall(read()).walk(Passage(Flow("udp", "10.0.1.1", 1, "10.0.1.2", 1), hooks=("output",)))
    assert walk.verdict is None and "lists more than" in walk.why_unknown
