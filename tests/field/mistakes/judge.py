"""Does a finding, as its JSON record, name the changed step? By kinds and values alone."""

import re
from ipaddress import ip_interface

from tests.field.mistakes.steps import Changed
from tests.field.mistakes.texts import SECRET, device_of, fits, holds, identity
from tests.field.mistakes.tuning import WORDS

BLAMED, SHOWN, UNNAMED, NO_FINDING = CLASSES = ("BLAMED", "SHOWN", "UNNAMED", "NO FINDING")
# The kinds of step that a cause's own sentences can be about.
ABOUT = {
    "blackhole-route": ("route", "routing-rule"),
    "unreachable-route": ("route", "routing-rule"),
    "ttl-exceeded": ("route",),
    "rp-filter": ("route", "setting"),
    "martian/own-source": ("address",),
    "no-socket": ("socket", "setting"),
    "bridge-vlan": ("bridge",),
    "other-host/wrong-address": ("device",),
    "unknown-vni": ("tunnel",),
    "no-route/tunnel-remote": ("tunnel",),
    "wireguard": ("tunnel",),
    "ipsec": ("ipsec",),
    "ipsec-policy": ("ipsec",),
    "forwarding-off": ("setting",),
    "ipv6-off": ("setting",),
    "neighbour-failed/request-ignored": ("setting",),
}
# Causes that themselves say that something is absent where they occur: its kind, and a word of its command.
ABSENT = {
    "no-route": ("route", ""),
    "rp-filter/no-route-back": ("route", ""),
    "no-source-address": ("address", ""),
    "device-down": ("device", " up"),
    "peer-refused/peer-down": ("device", " up"),
    "no-socket": ("socket", ""),
    "forwarding-off": ("setting", "forward"),
    "bridge-vlan": ("bridge", "vlan add"),
    "no-target/no-remote": ("bridge", "fdb"),
    "no-backend": ("ipvs", "-r "),
    "wireguard/no-peer": ("tunnel", "peer"),
    "ipsec/unknown-spi": ("ipsec", "state"),
    "ipsec-policy/no-state": ("ipsec", "state"),
    "ipsec-policy/no-policy": ("ipsec", "policy"),
}


def truths(mistake, refused):
    """The changed steps, each with whether it is absent. A refused one is as good as left out."""
    if mistake.change == "swap" and not mistake.changed[0].value and refused:
        return [(Changed(step), True) for step in mistake.network.steps if str(step) in refused]
    return [(each, mistake.change == "leave-out" or str(each.step) in refused) for each in mistake.changed]


def _look_up(table, finding):
    return table.get(f"{finding['cause']}/{finding['subcause']}") or table.get(finding["cause"])


def _sentences(finding):
    """Without the traffic, whose address and port would pass for a step's."""
    place = re.split(r" (?:was|were|failed) ", finding["headline"], maxsplit=1)[1:]
    return " ".join([*place, finding["explanation"]])


def _shows(kind, text, changed):
    step, name, old = changed
    if step.kind == "address":
        new = ip_interface(step.values["interface"].text)
        was = ip_interface(old) if name == "interface" else None
        device = [] if was else device_of(step)
        if kind == "route":
            return (not was or was.network != new.network) and holds(
                text, [str(new.network), *device_of(step)]
            )
        return holds(text, [str(new if was and was.ip == new.ip else new.ip), *device])
    if step.kind == "setting":
        return _shows_setting(text, *identity(step))
    is_visible = name and step.values[name].type not in SECRET
    return holds(text, identity(step) + ([step.values[name].text] if is_visible else []))


def _shows_setting(text, name, value):
    """Forwarding is one switch under several names."""
    if name.endswith(("ip_forward", "all.forwarding")):
        name = r"net\.ipv[46]\.(ip_forward|conf\.[^.]+\.forwarding)"
    return bool(re.search(rf"{name} ?= ?{value}\b", text))


def is_the_object(decision, changed, is_absent):
    step, kind, text = changed.step, decision["kind"], decision["text"]
    if decision["netns"] != step.netns or not fits(kind, step):
        return False
    if not is_absent:
        return not decision.get("missing") and _shows(kind, text, changed)
    if step.kind == "setting":
        name = identity(step)[0]
        return _shows_setting(text, name, 0) or bool(decision.get("missing") and holds(text, [name]))
    if step.kind == "address" and kind != "address":
        return False  # a missing route is only what followed
    if step.template.endswith(" up") and holds(text, [step.device, "down"]):
        return True
    return bool(decision.get("missing")) and holds(text, device_of(step))


def _cause_names(finding, changed):
    step, text, rule = changed.step, _sentences(finding), finding.get("rule")
    if finding["netns"] == step.netns and rule and rule["text"] and step.chain == rule["chain"]:
        return _shows(step.kind, rule["text"], changed)
    if step.kind not in (_look_up(ABOUT, finding) or ()):
        return False
    if step.kind == "setting":
        *_, device, switch = identity(step)[0].split(".")
        if finding["cause"] in ("forwarding-off", "ipv6-off", "rp-filter"):
            is_this = {"forwarding-off": "forward", "ipv6-off": "disable_ipv6", "rp-filter": "rp_filter"}
            is_here = finding["netns"] == step.netns and (device in ("all", "ipv4") or holds(text, [device]))
            return is_this[finding["cause"]] in switch and is_here
        return switch in text and holds(text, [step.netns])
    if changed.value and step.values[changed.value].type in SECRET and finding["subcause"] != "integrity":
        return False  # every sentence on a tunnel has its device
    return finding["netns"] == step.netns and _shows(step.kind, text, changed)


def _cause_misses(finding, step):
    text, rule, is_there = _sentences(finding), finding.get("rule"), finding["netns"] == step.netns
    if step.kind == "firewall":
        return bool(is_there and rule and rule["policy"] and rule["chain"] == step.chain)
    kind, word = _look_up(ABSENT, finding) or (None, "")
    if kind != step.kind or word not in step.command:
        return step.kind == "setting" and _cause_names(finding, Changed(step))
    if kind == "device" and not is_there:  # the other end of a cable
        is_there = holds(text, [step.netns])
    return is_there and holds(text, device_of(step))


def classify(finding, truth):
    if not finding:
        return NO_FINDING
    naming = [
        each for each in finding.get("decisions", ()) if any(is_the_object(each, *one) for one in truth)
    ]
    by_cause = (
        _cause_misses(finding, each.step) if is_absent else _cause_names(finding, each)
        for each, is_absent in truth
    )
    if any(each["blamed"] for each in naming) or any(by_cause):
        return BLAMED
    return SHOWN if naming else UNNAMED


def _knobs_in(finding):
    lines = [finding["headline"], finding["explanation"], *(each["text"] for each in finding["decisions"])]
    text = " ".join(filter(None, lines))
    return text, {word for word in WORDS if word in text}


def classify_slowness(finding, step):
    """BLAMED names the setting and no other. SHOWN has it among others, or has only its place."""
    if not finding:
        return NO_FINDING
    text, knobs = _knobs_in(finding)
    if finding["netns"] != step.netns and not holds(text, [step.netns]):
        return UNNAMED
    if step.identity in knobs or holds(text, step.identity.split()):
        return SHOWN if knobs - {step.identity} else BLAMED
    is_its_place = holds(text, [step.device]) if step.kind == "qdisc" else finding["cause"] == "slow-transfer"
    return SHOWN if is_its_place and not knobs else UNNAMED


def blames_another_knob(finding, step):
    knobs = _knobs_in(finding)[1] if finding else None
    return bool(knobs) and step.identity not in knobs


def blames_another(finding, truth):
    blamed = [each for each in (finding or {}).get("decisions", ()) if each["blamed"]]
    return bool(blamed) and not any(is_the_object(each, *one) for each in blamed for one in truth)
