"""Whether a line of configuration, as any tool prints it, is about a step."""

import contextlib
import re
from ipaddress import ip_interface

SECRET = ("private", "secret")
# The kinds of decision that can show a step. The configuration of a port or a tunnel has several names.
FITTING = {
    "address": ("address", "route"),
    "device": ("device", "bridge", "tunnel"),
    "bridge": ("bridge", "tunnel", "device"),
    "tunnel": ("tunnel", "device"),
    "mark": ("mark", "firewall"),
    "nat": ("nat", "firewall"),
}


def fits(kind, step):
    return kind in FITTING.get(step.kind, (step.kind,))


def normal(word):
    with contextlib.suppress(ValueError):
        return str(int(word, 0))
    with contextlib.suppress(ValueError):
        address = ip_interface(word)
        if not address.network.prefixlen:
            return "default"
        return str(address.ip if address.network.num_addresses == 1 else address)
    return word.lower()


def words(text):
    """An address with a port or a length, or a mark with a mask, also stands for its pieces."""
    found = set()
    for word in re.findall(r"[^\s,;\"'`()\[\]{}=…]+", text):
        word = word.rstrip(".").removesuffix(":") if not word.endswith("::") else word
        pieces = [word, word.split("/")[0]]
        if word.count(":") == 1:
            pieces += word.split(":")
        found.update(normal(piece) for piece in pieces if piece)
    return found


def holds(text, wanted):
    """Each of `wanted` is a word, or several with | between them, of which one will do."""
    found = words(text)

    def has(word):
        return word[:8] in text if word.endswith("=") else normal(word) in found  # a public key

    return all(any(map(has, each.split("|"))) for each in wanted)


def identity(step):
    if step.kind == "setting":
        return step.command.split("=")
    if step.identity is not None:
        return step.fill(step.identity).split()
    return [*(value.text for value in step.values.values()), *device_of(step)]


def device_of(step):
    return [step.fill(step.device)] if step.device else []


def visible(step):
    return [value.text for value in step.values.values() if value.type not in SECRET]
