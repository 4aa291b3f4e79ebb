"""General changes to a list of steps. Whether one breaks the traffic is found out by running it."""

import random as randomness
import re
from dataclasses import replace
from ipaddress import ip_network

from tests.field.mistakes.builder import values
from tests.field.mistakes.parts import healthy
from tests.field.mistakes.steps import Changed, Mistake, Step
from tests.field.mistakes.tuning import adjustable
from tests.field.mistakes.values import addresses, another

PLUMBING_SHARE = 0.35  # or addresses, devices and routes, which every part has, would be most of the mistakes
# With the value that is not the default. DEV is a device, or all.
SWITCHES = {
    4: {"rp_filter": 1, "arp_ignore": 8, "arp_filter": 1, "forwarding": 0, "disable_xfrm": 1},
    6: {"disable_ipv6": 1},
}


def pick(random, steps):
    """Every kind of step is as likely as another, however many steps it has."""
    wants_plumbing = random.random() < PLUMBING_SHARE
    steps = [step for step in steps if step.is_plumbing == wants_plumbing] or steps
    kind = random.choice(sorted({step.kind for step in steps}))
    return random.choice([step for step in steps if step.kind == kind])


def replaced(network, *pairs):
    """Each pair is a step, and the steps that take its place."""
    new = {id(old): steps for old, steps in pairs}
    return replace(network, steps=[each for step in network.steps for each in new.get(id(step), [step])])


def leave_out(random, network):
    step = pick(random, [step for step in network.steps if not step.creates])
    return Mistake("leave-out", replaced(network, (step, [])), [Changed(step)], f"left out {step}")


def change_value(random, network):
    step = pick(random, [step for step in network.steps if step.values and step.kind != "setting"])
    name = random.choice(list(step.values))
    if not (text := another(random, network, step, name)):
        return None
    new, old = step.with_value(name, text), step.values[name].text
    description = f"{text} for {old} in {new}"
    return Mistake("value", replaced(network, (step, [new])), [Changed(new, name, old)], description)


def swap(random, network):
    """Two steps change places, or two of one form have each other's value."""
    movable = [
        step for step in network.steps if not step.creates and step.tool not in ("sysctl", "listen", "wg")
    ]
    one = pick(random, movable)
    place = (one.netns, one.tool, one.table, one.chain)
    others = [
        step for step in movable if (step.netns, step.tool, step.table, step.chain) == place and step != one
    ]
    if not others or one.tool == "ipvsadm":
        return None
    other = random.choice(others)
    differing = [
        name
        for name in one.values
        if one.template == other.template and one.values[name] != other.values[name]
    ]
    if differing:
        name = random.choice(differing)
        first, second = one.values[name].text, other.values[name].text
        changed = [
            Changed(one.with_value(name, second), name, first),
            Changed(other.with_value(name, first), name, second),
        ]
        swapped = replaced(network, (one, [changed[0].step]), (other, [changed[1].step]))
        return Mistake("swap", swapped, changed, f"swapped values: {changed[0].step} and {changed[1].step}")
    if one.kind == other.kind and not one.chain:
        return None  # among these the order never matters
    swapped = replaced(network, (one, [other]), (other, [one]))
    return Mistake("swap", swapped, [Changed(one), Changed(other)], f"swapped {one} and {other}")


def with_another(random, network, step, *names):
    name = random.choice([name for name in names if name in step.values] or [None])
    text = name and another(random, network, step, name)
    return Changed(step.with_value(name, text), name, step.values[name].text) if text else None


def narrower_route(random, network, step):
    covered = step.values.get("prefix")
    inside = [each for each in addresses(network) if not covered or each in ip_network(covered.text)]
    address = random.choice(inside)
    prefix = ip_network((address, address.max_prefixlen - random.choice((0, 4, 7))), strict=False)
    template, identity = (text.replace("default", "$prefix") for text in (step.template, step.identity))
    new = replace(step, template=template, identity=identity, values={**step.values, **values(prefix=prefix)})
    if random.random() < 0.6:
        return with_another(random, network, new, "address", "device")
    kind = random.choice(("blackhole", "unreachable", "prohibit"))
    kept = {name: value for name, value in new.values.items() if name in ("prefix", "table")}
    template = f"route add {kind} $prefix" + " table $table" * ("table" in kept)
    return Changed(replace(new, template=template, identity=f"{kind} $prefix", values=kept))


def earlier_routing_rule(random, _network, step):
    priority = step.identity.split()[0]
    earlier, action = str(int(priority) - 5), random.choice(("lookup main", "prohibit", "blackhole"))
    template = re.sub("lookup .*", action, step.template.replace(priority, earlier))
    kept = {name: value for name, value in step.values.items() if name != "table"}
    return Changed(replace(step, template=template, identity=f"{earlier} {action.split()[-1]}", values=kept))


def earlier_refusal(random, _network, step):
    if "accept" not in step.identity:
        return None
    word = random.choice(("drop", "reject"))
    template = step.template.replace("accept", word).replace("ACCEPT", word.upper())
    return Changed(replace(step, template=template, identity=step.identity.replace("accept", word)))


def second_holder(random, network, step):
    """The address is also on another device, here or on another host."""
    netns = random.choice(list(network.devices))
    new = replace(step, netns=netns).with_value("device", random.choice(network.devices[netns]))
    return Changed(new) if new != step else None


def blocking_policy(_random, _network, step):
    if "policy" not in step.template:
        return None
    # A policy with the same selector would be refused.
    template = re.sub(
        "priority .*", "priority 10 action block", step.template.replace("src $prefix_from ", "")
    )
    kept = {"prefix_to": step.values["prefix_to"]}
    return Changed(replace(step, template=template, identity="$prefix_to block", values=kept))


SHADOWS = {
    "route": narrower_route,
    "routing-rule": earlier_routing_rule,
    "firewall": earlier_refusal,
    "address": second_holder,
    "ipsec": blocking_policy,
    "nat": lambda *arguments: with_another(*arguments, "address_to", "port_to"),
    "mark": lambda *arguments: with_another(*arguments, "mark"),
    "tunnel": lambda *arguments: with_another(*arguments, "public"),
    "bridge": lambda *arguments: with_another(*arguments, "vlan"),
}
FIRST_WINS = ("firewall", "nat")


def shadow(random, network):
    step = pick(random, [step for step in network.steps if step.kind in SHADOWS and not step.creates])
    if not (changed := SHADOWS[step.kind](random, network, step)):
        return None
    new = changed.step
    if step.kind == "address":
        shadowed = replace(network, steps=[*network.steps, new])
    else:
        shadowed = replaced(network, (step, [new, step] if step.kind in FIRST_WINS else [step, new]))
    return Mistake("shadow", shadowed, [changed], f"added {new}")


def flip_sysctl(random, network):
    """One that the network sets, or one that it leaves alone."""
    settings = [step for step in network.steps if step.kind == "setting"]
    if settings and random.random() < 0.35:
        step = pick(random, settings)
        new = step.with_value("switch", "0")
        flipped = replaced(network, (step, [new]))
    else:
        version, netns = 6 if network.is_ipv6 else 4, random.choice(list(network.devices))
        name, value = random.choice(list(SWITCHES[version].items()))
        device = random.choice(["all", *network.devices[netns]])
        new = Step(
            "setting", netns, "sysctl", f"net.ipv{version}.conf.{device}.{name}=$switch", values(switch=value)
        )
        flipped = replace(network, steps=[*network.steps, new])
    return Mistake("sysctl", flipped, [Changed(new, "switch")], f"set {new}")


def mistune(random, network):
    choices = list(adjustable(network))
    kind = random.choice(sorted({step.kind for step, *_ in choices}))
    step, name, old = random.choice([each for each in choices if each[0].kind == kind])
    new = step.with_value(name, another(random, network, step, name))
    changed = replaced(network, (old, [new])) if old else replace(network, steps=[*network.steps, new])
    description = f"{new.values[name].text} as {name} in {new}"
    return Mistake("tuning", changed, [Changed(new, name)], description)


CHANGES = {leave_out: 25, change_value: 38, swap: 12, shadow: 15, flip_sysctl: 10}


def mistake(seed):
    random, network = randomness.Random(f"mistake {seed}"), healthy(seed, "m")
    if network.load:
        return mistune(random, network)
    (change,) = random.choices(list(CHANGES), list(CHANGES.values()))
    for _ in range(20):
        if made := change(random, network):
            return made
    return leave_out(random, network)
