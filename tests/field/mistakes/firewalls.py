"""Firewall steps, in the words of nft or of either iptables."""

from tests.field.mistakes.builder import values

FLAVOURS = ("nft", "iptables-nft", "iptables-legacy")
# For nft, and for iptables.
MATCHES = {
    "device_in": ("iifname $device_in", "-i $device_in"),
    "device_out": ("oifname $device_out", "-o $device_out"),
    "prefix": ("{ip} saddr $prefix", "-s $prefix"),
    "address": ("{ip} daddr $address", "-d $address"),
    "port": ("$protocol dport $port", "-p $protocol --dport $port"),
}
ESTABLISHED = ("ct state established,related", "-m conntrack --ctstate ESTABLISHED,RELATED")
# The kind of step, a word that either tool prints for it, and the two forms.
ACTIONS = {
    "accept": ("firewall", "accept", "accept", "-j ACCEPT"),
    "drop": ("firewall", "drop", "drop", "-j DROP"),
    "reject": ("firewall", "reject", "reject", "-j REJECT"),
    "dnat": ("nat", "dnat", "dnat to $address_to:$port_to", "-j DNAT --to-destination $address_to:$port_to"),
    "snat": ("nat", "snat", "snat to $address_to", "-j SNAT --to-source $address_to"),
    "masquerade": ("nat", "masquerade", "masquerade", "-j MASQUERADE"),
    "mark": ("mark", "mark", "meta mark set $mark", "-j MARK --set-mark $mark"),
}
PRIORITIES = {"filter": 0, "mangle": -150, "nat": -100}


class Firewall:
    def __init__(self, net, netns, flavour=None):
        self._net, self._netns = net, netns
        self._tool = flavour or net.random.choice(FLAVOURS)
        self._is_nft = self._tool == "nft"
        self._ip = "ip" if net.version == 4 else "ip6"
        self._made = set()

    def _name(self, chain):
        return chain if self._is_nft else chain.upper()

    def _create(self, table, chain, template, identity=None):
        if template not in self._made:
            self._made.add(template)
            options = {"table": table, "chain": chain, "identity": identity, "creates": True}
            self._net.add("firewall", self._netns, self._tool, template, **options)

    def chain(self, table, hook, policy="accept"):
        name = self._name(hook)
        if self._is_nft:
            kind, priority = "nat" if table == "nat" else "filter", PRIORITIES[table]
            base = f"{{ type {kind} hook {hook} priority {priority}; policy {policy}; }}"
            self._create(table, None, f"add table {self._ip} {table}")
            self._create(table, name, f"add chain {self._ip} {table} {name} {base}")
        else:
            self._create(table, name, f":{name} {policy.upper()} [0:0]")

    def _add(self, kind, table, chain, words, identity, given):
        chain = self._name(chain)
        start = f"add rule {self._ip} {table} {chain}" if self._is_nft else f"-A {chain}"
        template = " ".join([start, *words]).replace("{ip}", self._ip)
        identity = " ".join([*identity, *(f"${name}" for name in given)])
        self._net.add(
            kind, self._netns, self._tool, template, given, identity=identity, table=table, chain=chain
        )

    def rule(self, table, chain, action, established=False, **given):
        form = 0 if self._is_nft else 1
        if table != "filter":
            self.chain(table, chain)
        if "port" in given:
            given.setdefault("protocol", self._net.protocol)
        given = values(**given)
        kind, word, *forms = ACTIONS[action]
        words = [MATCHES[name][form] for name in MATCHES if name in given]
        words += [ESTABLISHED[form]] * established + [forms[form]]
        self._add(kind, table, chain, words, [word, *["established"] * established], given)

    def guard(self, hook, **wanted):
        """Lets through only replies, what is wanted, and another service."""
        net, chain = self._net, hook
        has_last_rule = net.chance(0.3)
        self.chain("filter", hook, "accept" if has_last_rule else "drop")
        self.rule("filter", hook, "accept", established=True)
        if net.chance(0.3):
            chain = net.random.choice(("services", "allowed", "published"))
            name = self._name(chain)
            self._create(
                "filter", name, f"add chain {self._ip} filter {name}" if self._is_nft else f":{name} - [0:0]"
            )
            self._add(
                "firewall",
                "filter",
                hook,
                [f"jump {name}" if self._is_nft else f"-j {name}"],
                ["jump|-j", name],
                {},
            )
        for given in net.random.sample([wanted, {"protocol": "tcp", "port": net.port()}], 2):
            self.rule("filter", chain, "accept", **given)
        if has_last_rule:
            self.rule("filter", hook, net.random.choice(("drop", "reject")))
