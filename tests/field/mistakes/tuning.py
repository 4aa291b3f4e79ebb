"""Networks whose traffic is timed, and the changes that may slow it. Running it shows whether one does."""

from dataclasses import replace
from typing import NamedTuple, Optional

from tests.field.mistakes.builder import values
from tests.field.mistakes.steps import Load, Step

TRANSFER_BYTES, REQUESTS = 4_000_000, 60
SENDER, RECEIVER = "sender", "receiver"


class Knob(NamedTuple):
    """A setting of one end. Without a `harmless` value, only a mistake sets it."""

    word: str  # by which a finding names it
    ends: tuple
    tool: str
    template: str
    type: str
    harmless: Optional[int] = None

    def step(self, netns, value):
        kind = "setting" if self.tool == "sysctl" else "socket"
        return Step(kind, netns, self.tool, self.template, values(**{self.type: value}), identity=self.word)


KNOBS = (
    Knob("tcp_rmem", (RECEIVER,), "sysctl", "net.ipv4.tcp_rmem=4096 $bytes $bytes", "bytes", 8 << 20),
    Knob("tcp_wmem", (SENDER,), "sysctl", "net.ipv4.tcp_wmem=4096 16384 $bytes", "bytes", 8 << 20),
    Knob("tcp_window_scaling", (SENDER, RECEIVER), "sysctl", "net.ipv4.tcp_window_scaling=$on", "on", 1),
    Knob("SO_RCVBUF", (RECEIVER,), "setsockopt", "SOL_SOCKET SO_RCVBUF $bytes", "bytes"),
    Knob("SO_SNDBUF", (SENDER,), "setsockopt", "SOL_SOCKET SO_SNDBUF $bytes", "bytes"),
    Knob("TCP_WINDOW_CLAMP", (RECEIVER,), "setsockopt", "IPPROTO_TCP TCP_WINDOW_CLAMP $bytes", "bytes"),
)
NO_DELAY = Knob("TCP_NODELAY", (SENDER,), "setsockopt", "IPPROTO_TCP TCP_NODELAY $on", "on", 1)
METRICS = {"window": "bytes", "mtu": "mtu"}  # of a route, with their types
WORDS = [knob.word for knob in (*KNOBS, NO_DELAY)]


def ends(network):
    """The namespaces of those who send and receive the data, or the requests."""
    pair = network.traffic.netns, next(step.netns for step in network.steps if step.tool == "listen")
    return dict(zip((SENDER, RECEIVER), pair[::-1] if network.load.kind == "download" else pair))


def _exits(network):
    """The first and the last cable that the data takes, each from the end that sends it."""
    sender, receiver = ends(network).values()
    cables = [*network.cables, *(each[2:] + each[:2] for each in network.cables)]
    first = next(each for each in cables if each[0] == sender)
    return list(dict.fromkeys([first, next(each for each in cables if each[2] == receiver)]))


def _qdisc(netns, device, template, **given):
    identity = f"{template.split()[0]} {device}"
    command = f"qdisc add dev {device} root {template}"
    return Step("qdisc", netns, "tc", command, values(**given), identity=identity, device=device)


def timed(random, network):
    """The network with a load, a distance, perhaps a shaper, and some settings that do no harm."""
    kind = random.choice(("upload", "upload", "download", "download", "requests"))
    network = replace(network, load=Load(kind, REQUESTS if kind == "requests" else TRANSFER_BYTES))
    *others, far = random.sample(exits := _exits(network), len(exits))
    # Half of the round trip each way, as a wait of 50 ms in one qdisc is itself a finding.
    delay = random.randint(1, 3) if kind == "requests" else random.randint(20, 30)
    steps = [
        _qdisc(*far[:2], "netem limit 10000 delay ${delay}ms loss $loss%", delay=delay, loss=0),
        _qdisc(*far[2:], f"netem limit 10000 delay {delay}ms"),
    ]
    if others and random.random() < 0.7:
        steps.append(_qdisc(*others[0][:2], "tbf rate ${rate}mbit burst 128kb latency 200ms", rate=1000))
    knobs = [knob for knob in KNOBS if knob.harmless and random.random() < 0.4]
    for knob in knobs + [NO_DELAY] * (kind == "requests"):
        steps.append(knob.step(ends(network)[random.choice(knob.ends)], knob.harmless))
    return replace(network, steps=[*network.steps, *steps])


def adjustable(network):
    """Each step that bears on the load's speed, with the name of such a value, and the step that it replaces.

    Those that the network lacks, and the routes with a new metric, have a value that is yet to be drawn.
    """
    places = ends(network)
    for step in network.steps:
        if step.kind == "qdisc" or step.identity in WORDS:
            yield from ((step, name, step) for name in step.values)
    if network.load.kind == "requests":
        return
    for knob in KNOBS:
        if not any(step.identity == knob.word for step in network.steps):
            yield from ((knob.step(places[end], 1), knob.type, None) for end in knob.ends[:1])
    for step in network.steps:
        if step.kind == "route" and step.netns == places[RECEIVER]:
            for metric, name in METRICS.items():
                more = {"template": f"{step.template} {metric} ${name}", "identity": f"route {metric}"}
                yield replace(step, values={**step.values, **values(**{name: 1})}, **more), name, step
