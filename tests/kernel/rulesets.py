"""Seeded random rulesets for nft and iptables. Each rule logs its name when it matches."""

from dataclasses import dataclass, field, replace

LOG_GROUP = 7
PORTS = (22, 53, 80, 443, 8080)
MARKS = (0, 1, 2, 3, 0x10, 0x11)
HOOKS = ("prerouting", "input", "forward", "output", "postrouting")
HOSTS = (7, 8, 130)  # nobody has these addresses, so nobody answers


def address(version, side, host):
    return f"10.0.{side}.{host}" if version == 4 else f"fd00:{side}::{host:x}"


@dataclass
class Rule:
    name: str
    conditions: list
    action: str
    values: tuple = ()  # of a map, which is then the action


@dataclass
class Chain:
    tool: str
    family: str
    table: str
    name: str
    hook: str = ""
    kind: str = "filter"
    priority: int = 0
    policy: str = "accept"
    rules: list = field(default_factory=list)

    @property
    def label(self):
        return f"{self.tool} {self.table} {self.name}"


class Words:
    """What both languages share."""

    def __init__(self, chance, version, strictness):
        """`strictness` is below 1 for one firewall of several, so that packets still get through."""
        self.chance, self.version, self.pick, self.strictness = chance, version, chance.choice, strictness
        self.icmp = "icmp" if version == 4 else "icmpv6"

    def maybe(self, text, odds=0.2):
        return text if self.chance.random() < odds else ""

    def drop_or_accept(self, odds):
        return self.maybe("drop", odds * self.strictness) or "accept"

    def host(self, version=None):
        return address(version or self.version, self.pick((1, 2)), self.pick((1, *HOSTS)))

    def addresses(self, version=None):
        version, side = version or self.version, self.pick((1, 2))
        lengths = (24, 25, 29) if version == 4 else (64, 121, 125)
        return self.pick([self.host(version), f"{address(version, side, 0)}/{self.pick(lengths)}"])

    def address_range(self):
        side = self.pick((1, 2))
        return f"{address(self.version, side, 1)}-{address(self.version, side, self.pick(HOSTS))}"

    def ports(self):
        return sorted(self.chance.sample(PORTS, 2))

    def target(self, with_port):
        host = self.host()
        return host if not with_port else f"{host if self.version == 4 else f'[{host}]'}:{self.pick(PORTS)}"

    def conditions(self, chain, service=None):
        makers = [self.source, self.destination, self.device, self.mark, self.state, self.rare, self.service]
        is_before_tracking = chain.table == "raw" or chain.priority < -200  # where nobody asks for the state
        weights = [3, 3, 3, 2, 0.1 if is_before_tracking else 1, 3, 0 if service else 6]
        chosen = dict.fromkeys(self.chance.choices(makers, weights, k=self.pick((0, 1, 1, 2, 2, 2, 2, 3, 3))))
        return [*filter(None, [service]), *(make(chain) for make in chosen)]

    def rule(self, name, chain, targets):
        roll, odds = self.chance.random(), 0.25 if targets else 0
        if roll < odds:
            return Rule(name, self.conditions(chain), self.jump(self.pick(targets), self.maybe("goto", 0.3)))
        if roll < odds + 0.2:
            return Rule(name, self.conditions(chain), self.marking())
        if chain.kind == "nat" and roll < 0.85:
            service = self.maybe(self.protocol(self.pick(("tcp", "udp"))), 0.5)
            return Rule(name, self.conditions(chain, service), self.translation(chain, bool(service)))
        verdict = self.maybe("return", 0.15) or self.drop_or_accept(0 if chain.kind == "nat" else 0.33)
        conditions = self.conditions(chain) or [self.service(chain)]
        return Rule(name, conditions, self.verdict(verdict, chain))

    def family(self, base, helpers):
        """A base chain, and those that only it leads to."""
        chains = [base, *(replace(base, name=f"{base.name}-{n}".lower(), rules=[]) for n in range(helpers))]
        for place, chain in enumerate(chains):
            targets = [later.name for later in chains[place + 1 :]]
            for number in range(self.chance.randint(2, 6)):
                chain.rules.append(self.rule(f"{chain.label} {number}", chain, targets))
        return [base, *(replace(chain, hook="") for chain in chains[1:])]


class Nft(Words):
    def __init__(self, chance, version, strictness):
        super().__init__(chance, version, strictness)
        self.ip, self.next_header = ("ip", "ip protocol") if version == 4 else ("ip6", "ip6 nexthdr")

    def no(self):
        return self.maybe("!= ")

    def end(self, chain, end):
        if chain.family == "inet" and self.maybe("other", 0.05) and chain.kind != "nat":
            return f"meta nfproto != ipv{self.pick((4, 6))}"
        mask = "255.255.0.255 == 10.0.0.7" if self.version == 4 else "ffff::ff == fd00::7"
        values = [
            self.addresses(),
            self.addresses(),
            self.address_range(),
            f"{{ {self.host()}, {self.host()} }}",
        ]
        return f"{self.ip} {end} " + self.pick(
            [self.no() + self.pick([*values, "@hosts"])] * 9 + [f"& {mask}"]
        )

    def source(self, chain):
        return self.end(chain, "saddr")

    def destination(self, chain):
        return self.end(chain, "daddr")

    def device(self, chain):
        end = self.pick(("iif", "oif"))
        names = ['"left"', '"right"', '"lo"', '{ "left", "lo" }']
        return self.pick(
            [f"{end} {self.no()}{self.pick(names)}", f"{end}name {self.no()}" + self.pick([*names, '"ri*"'])]
        )

    def mark(self, chain):
        masked = (
            f"& {self.pick((1, 3, 0x10, 0xFFFFFFF0))} {self.pick(('==', '!='))} {self.pick((0, 1, 0x10))}"
        )
        value = self.pick([f"{self.no()}{self.pick(MARKS)}", masked, "{ 1, 2 }", "> 1", "1-3"])
        return f"{self.pick(('meta', 'meta', 'ct'))} mark {value}"

    def state(self, chain):
        states = [
            "new",
            "established,related",
            "invalid",
            "!= new",
            "{ new, untracked }",
            "! established,invalid",
        ]
        others = [
            "ct status dnat",
            "ct status snat",
            "ct status ! dnat",
            "ct status & dnat == 0",
            "ct direction reply",
        ]
        return self.pick([f"ct state {self.pick(states)}"] * 2 + [self.pick(others)])

    def protocol(self, name):
        return f"meta l4proto {name}"

    def service(self, chain):
        name, (low, high) = self.pick(("tcp", "udp")), self.ports()
        ports = self.pick([low, high, f"{low}-{high}", f"{{ {low}, {high} }}", "@ports"])
        flags = [
            "syn",
            "== syn",
            "!= syn",
            "& (syn | ack) == syn",
            "& (fin | syn) != 0",
            "! ack",
            "syn,ack / syn,ack",
        ]
        return self.pick(
            [f"{name} dport {self.no()}{ports}"] * 6
            + [
                f"{name} sport {self.pick(('<', '>='))} 1024",
                f"meta l4proto {{ tcp, udp }} th dport {ports}",
                f"meta l4proto {self.no()}{name}",
                f"{self.next_header} {self.no()}{self.pick((name, self.icmp))}",
                f"{self.icmp} type {self.no()}{self.pick(('echo-request', '{ echo-reply, time-exceeded }'))}",
                f"tcp flags {self.pick(flags)}",
            ]
        )

    def rare(self, chain):
        return self.pick(
            [
                f"fib daddr type {self.no()}local",
                f"meta length {self.pick(('>', '<='))} {self.pick((45, 65))}",
                f"{self.ip} daddr . meta mark {{ {self.host()} . 0, {self.host()} . 1 }}",
                f"{self.ip} saddr . th dport @pairs",
                f"ct original {self.ip} daddr {self.no()}{self.addresses()}",
                f"{'meta' if chain.hook in HOOKS[:3] else 'rt'} ipsec {self.pick(('exists', 'missing'))}",
                "counter",
                self.pick(["ip ttl" if self.version == 4 else "ip6 hoplimit"]) + self.pick((" 64", " < 64")),
                self.pick(["numgen inc mod 1 0", "meta pkttype host", "@nh,0,4 4", "meta cpu 99"]),
            ]
        )

    def jump(self, name, goto):
        return f"{goto or 'jump'} {name}"

    def marking(self):
        value = self.pick(MARKS[1:])
        return self.pick(
            [
                f"meta mark set {value}",
                "ct mark set meta mark",
                "meta mark set ct mark",
                f"ct mark set {value}",
            ]
            + [f"meta mark set meta mark {how}" for how in (f"| {value}", f"^ {value}", "& 0xf0 | 2", "<< 4")]
            + [f"meta mark set {value} meta mark & 1 == 1 accept", "notrack"]
            + ['meta mark set iifname map { "left" : 1, "lo" : 2 }']
        )

    def translation(self, chain, with_port):
        ip, port = (
            f"{self.ip} " * (chain.family == "inet"),
            self.maybe(f" to :{self.pick(PORTS)}", 0.7 * with_port),
        )
        if chain.hook in ("prerouting", "output"):
            by_map = f"dnat {ip}to th dport map {{ 53 : {self.host()}, 80 : {self.host()} }}"
            return self.pick(
                [f"dnat {ip}to {self.target(with_port)}"] * 3 + [f"redirect{port}"] + [by_map] * with_port
            )
        return self.pick(
            [f"snat {ip}to {self.target(False)}"] + ["masquerade"] * (chain.hook == "postrouting")
        )

    def verdict(self, verdict, chain):
        if verdict != "drop" or chain.hook == "postrouting":
            return verdict
        return self.pick(["drop", "drop", "reject", f"reject with {self.icmp} admin-prohibited"])

    def rule(self, name, chain, targets):
        if self.chance.random() > 0.1:
            return super().rule(name, chain, targets)
        verdicts = [
            "accept",
            "return",
            "continue",
            *(self.jump(each, self.maybe("goto")) for each in targets),
        ]
        values = self.pick(verdicts), self.pick(verdicts)
        key, *keys = self.pick(
            [
                ("tcp dport", *self.ports()),
                ("iifname", '"left"', '"right"'),
                ("ct state", "established", "new"),
            ]
        )
        action = f"{key} vmap {{ {keys[0]} : {values[0]}, {keys[1]} : {values[1]} }}"
        return Rule(name, [self.source(chain)] * self.pick((0, 1)), action, values)

    def chains(self):
        chains = []
        for table in ("one", "two"):
            family = self.pick(("inet", self.ip))
            for hook in HOOKS:
                if self.chance.random() < 0.55:
                    policy = self.drop_or_accept(0.15 if hook.endswith("routing") else 0.5)
                    priority = self.pick((-300, -150, -150, -50, 0, 0, 0, 10, 150))
                    base = Chain("nft", family, table, f"at-{hook}", hook, "filter", priority, policy)
                    chains += self.family(base, self.pick((0, 1, 2)))
                if hook != "forward" and self.chance.random() < 0.4:
                    base = Chain("nft", family, table, f"nat-{hook}", hook, "nat", self.pick((-100, 0, 100)))
                    chains += self.family(base, self.pick((0, 1)))
        return chains

    def text(self, chains):
        kind = f"ipv{self.version}_addr"
        first, second = address(self.version, 1, 7), address(self.version, 2, 0)
        sets = f"""set hosts {{ type {kind}; flags interval;
                elements = {{ {first}, {second}-{second[:-1]}8 }}; }}
            set ports {{ type inet_service; elements = {{ 22, 443, 8080 }}; }}
            set pairs {{ type {kind} . inet_service; flags interval; elements = {{ {first} . 50-90 }}; }}"""
        tables = dict.fromkeys(f"{chain.family} {chain.table}" for chain in chains)
        lines = [f"table {table} {{\n{sets}\n}}" for table in tables]
        for chain in chains:
            base = (
                f"{{ type {chain.kind} hook {chain.hook} priority {chain.priority}; policy {chain.policy}; }}"
            )
            lines.append(f"add chain {chain.family} {chain.table} {chain.name} {base if chain.hook else ''}")
        for chain in chains:
            add = f"add rule {chain.family} {chain.table} {chain.name}"
            lines.append(
                f'{add} log group {LOG_GROUP} prefix "{"base" if chain.hook else "chain"} {chain.label}"'
            )
            for rule in chain.rules:
                log = f'log group {LOG_GROUP} prefix "rule {rule.name}"'
                lines.append(f'{add} {" ".join(rule.conditions)} {log} {rule.action} comment "{rule.name}"')
        return "\n".join(lines) + "\n"


class Iptables(Words):
    def __init__(self, chance, version, strictness, kind):
        super().__init__(chance, version, strictness)
        self.tool = f"{'iptables' if version == 4 else 'ip6tables'}-{kind}"
        self.icmp = "icmp" if version == 4 else "ipv6-icmp"

    def no(self):
        return self.maybe("! ")

    def end(self, end):
        masked = "10.0.0.7/255.255.0.255" if self.version == 4 else "fd00::7/ffff::ff"
        by_range = f"-m iprange {self.no()}--{end}-range {self.address_range()}"
        return self.pick([f"{self.no()}-{end[0]} {self.addresses()}"] * 6 + [by_range, f"-{end[0]} {masked}"])

    def source(self, chain):
        return self.end("src")

    def destination(self, chain):
        return self.end("dst")

    def device(self, chain):
        ends = {"PREROUTING": "i", "INPUT": "i", "OUTPUT": "o", "POSTROUTING": "o"}.get(chain.name, "io")
        return f"{self.no()}-{self.pick(ends)} {self.pick(('left', 'right', 'lo', 'ri+', 'l+'))}"

    def mark(self, chain):
        value = self.pick([self.pick(MARKS), "1/1", "0/3", "0x10/0x10", "0/0x10"])
        return f"-m {self.pick(('mark', 'mark', 'connmark'))} {self.no()}--mark {value}"

    def state(self, chain):
        states = ["NEW", "RELATED,ESTABLISHED", "INVALID", "NEW,UNTRACKED"]
        translated = (
            f"-m conntrack {self.no()}--ctstate {self.pick([*states, 'DNAT', 'SNAT', 'ESTABLISHED,DNAT'])}"
        )
        return self.pick([translated, translated, f"-m state {self.no()}--state {self.pick(states)}"])

    def protocol(self, name):
        return f"-p {name}"

    def service(self, chain):
        name, (low, high) = self.pick(("tcp", "udp")), self.ports()
        icmp = "icmp --icmp-type" if self.version == 4 else "icmp6 --icmpv6-type"
        kinds = ("8", "0", "8/0", "8/1", "any") if self.version == 4 else ("128", "129", "128/0", "128/1")
        end = self.pick(("d", "d", "s", ""))
        flags = ("FIN,SYN,RST,ACK SYN", "SYN,ACK SYN,ACK", "FIN NONE")
        return self.pick(
            [f"-p {name} -m {name} {self.no()}--dport {self.pick([low, high, f'{low}:{high}'])}"] * 5
            + [
                f"-p {name} -m {name} --sport 1024:65535",
                f"-p {name} -m multiport {self.no()}--{end}ports {low},{high}:{high + 9}",
                f"{self.no()}-p {self.pick((name, self.icmp))}",
                f"-p {self.icmp} -m {icmp.replace(' ', ' ' + self.no())} {self.pick(kinds)}",
                f"-p tcp -m tcp {self.no()}--tcp-flags {self.pick(flags)}",
            ]
        )

    def rare(self, chain):
        direction = "in" if chain.hook in HOOKS[:3] else "out"
        return self.pick(
            [
                f"-m addrtype {self.no()}--{self.pick(('src', 'dst'))}-type LOCAL",
                f"-m length {self.no()}--length 0:{self.pick((45, 65))}",
                f"-m conntrack {self.no()}--ctorigdst {self.addresses()}",
                f"-m conntrack {self.no()}--ctorigdstport {self.pick(PORTS)}",
                f"-m policy --dir {direction} --pol {self.pick(('none', 'ipsec'))}",
                ("-m ttl --ttl-" if self.version == 4 else "-m hl --hl-") + self.pick(("eq 64", "lt 64")),
            ]
        )

    def jump(self, name, goto):
        return f"-{'g' if goto else 'j'} {name}"

    def marking(self):
        value = self.pick(MARKS[1:])
        return self.pick(
            [f"-j MARK --{how}-mark {value}" for how in ("set", "or", "xor", "and")]
            + [f"-j MARK --set-xmark {value}/0x3", f"-j CONNMARK --set-mark {value}"]
            + [f"-j CONNMARK --{how}-mark{self.maybe(' --mask 3', 0.5)}" for how in ("save", "restore")]
        )

    def translation(self, chain, with_port):
        if chain.hook in ("prerouting", "output"):
            redirect = "-j REDIRECT" + self.maybe(f" --to-ports {self.pick(PORTS)}", 0.7 * with_port)
            return self.pick([f"-j DNAT --to-destination {self.target(with_port)}"] * 3 + [redirect])
        return self.pick(
            [f"-j SNAT --to-source {self.target(False)}"] + ["-j MASQUERADE"] * (chain.hook != "input")
        )

    def verdict(self, verdict, chain):
        if verdict == "return" and chain.table == "raw":
            return "-j CT --notrack"
        return "-j " + (
            self.maybe("REJECT", 0.3 * (verdict == "drop" and chain.table == "filter")) or verdict.upper()
        )

    def chains(self):
        tables = {"raw": HOOKS[::3], "mangle": HOOKS, "nat": HOOKS[:2] + HOOKS[3:], "filter": HOOKS[1:4]}
        chains = []
        for table, hooks in (tables | {"security": HOOKS[1:4]}).items():
            for hook in hooks:
                kind, family = "nat" if table == "nat" else "filter", "ip" if self.version == 4 else "ip6"
                base = Chain(self.tool, family, table, hook.upper(), hook, kind)
                if self.chance.random() < {"filter": 0.9, "nat": 0.6}.get(table, 0.3):
                    base.policy = self.drop_or_accept({"filter": 0.6, "nat": 0}.get(table, 0.1))
                    chains += self.family(base, self.pick((0, 1, 2)))
                else:
                    chains.append(base)
        return chains

    def text(self, chains):
        lines, log = [], f"-j NFLOG --nflog-group {LOG_GROUP} --nflog-prefix"
        for table in dict.fromkeys(chain.table for chain in chains):
            own = [chain for chain in chains if chain.table == table]
            lines += [
                f"*{table}",
                *(f":{each.name} {each.policy.upper() if each.hook else '-'}" for each in own),
            ]
            for chain in own:
                lines.append(f'-A {chain.name} {log} "{"base" if chain.hook else "chain"} {chain.label}"')
                for rule in chain.rules:
                    start = f"-A {chain.name} {' '.join(rule.conditions)}"
                    lines.append(f'{start} {log} "rule {rule.name}"')
                    lines.append(f'{start} -m comment --comment "{rule.name}" {rule.action}')
            lines.append("COMMIT")
        return "\n".join(lines) + "\n"
