"""How a value of each type goes wrong. Nothing here knows what the value is for."""

from ipaddress import ip_address, ip_interface, ip_network

from tests.field.mistakes import keys
from tests.field.mistakes.builder import ports_of, subnet_of

NEAR = (-10, -2, -1, 1, 2, 10)
LENGTHS = {4: (16, 20, 25, 26, 28, 30, 32), 6: (32, 44, 122, 124, 126, 128)}


def texts(network, value_type):
    return [
        value.text for step in network.steps for value in step.values.values() if value.type == value_type
    ]


def addresses(network):
    return [ip_interface(text).ip for text in texts(network, "interface")]


def elsewhere(random, network, address):
    """The same host in another subnet, of this network or of none."""
    unused = subnet_of(network.seed, address.version, random.randrange(200, 250))[0]
    base = random.choice([unused, random.choice(addresses(network))])
    return type(address)(int(base) & ~255 | int(address) & 255)


def nearby(random, address):
    return type(address)(int(address) & ~255 | (int(address) % 256 + random.choice(NEAR) - 1) % 254 + 1)


def wrong_address(random, network, _step, text):
    address = ip_address(text)
    return random.choice(
        [nearby(random, address), elsewhere(random, network, address), random.choice(addresses(network))]
    )


def wrong_interface(random, network, _step, text):
    old = ip_interface(text)
    if random.random() < 0.4:
        return f"{old.ip}/{random.choice(LENGTHS[old.version])}"
    address = random.choice([nearby(random, old.ip), elsewhere(random, network, old.ip)])
    return f"{address}/{old.network.prefixlen}"


def wrong_prefix(random, network, _step, text):
    old = ip_network(text)
    if not old.prefixlen:
        return ip_interface(random.choice(texts(network, "interface"))).network
    if random.random() < 0.4:
        return ip_network((old[0], random.choice(LENGTHS[old.version])), strict=False)
    return ip_network((elsewhere(random, network, old[0]), old.prefixlen), strict=False)


def wrong_number(random, _network, _step, text):
    number = int(text, 0) + random.choice(NEAR)
    return hex(number) if text.startswith("0x") else number


def wrong_port(random, network, _step, text):
    ports = ports_of(network.seed)
    return random.choice([ports[(int(text) + random.choice(NEAR)) % len(ports)], *texts(network, "port")[:1]])


def wrong_digit(random, _network, _step, text):
    return text[:-1] + random.choice("0123456789abcdef")


def unused_key(pool):
    def draw(random, network, _step, _text):
        used = {*texts(network, "public"), *texts(network, "private")}
        return random.choice(
            [key for n, key in enumerate(pool) if not {keys.PUBLIC[n], keys.PRIVATE[n]} & used]
        )

    return draw


WRONG = {
    "address": wrong_address,
    "interface": wrong_interface,
    "prefix": wrong_prefix,
    "port": wrong_port,
    "device": lambda random, network, step, _text: random.choice(network.devices[step.netns]),
    "protocol": lambda random, *_: random.choice(("tcp", "udp")),
    "public": unused_key(keys.PUBLIC),
    "private": unused_key(keys.PRIVATE),
    "on": lambda *_: 0,
    "bytes": lambda random, *_: random.choice((8, 16, 32, 64)) << 10,
    "mtu": lambda random, *_: random.choice((576, 1280)),
    "rate": lambda random, *_: random.choice((1, 2, 5)),
    "loss": lambda random, *_: random.choice((3, 8, 15)),
    "delay": lambda _random, _network, _step, text: int(text) * 20,
    **dict.fromkeys(("mac", "secret"), wrong_digit),
    **dict.fromkeys(("table", "mark", "vlan", "vni", "spi", "reqid"), wrong_number),
}


def another(random, network, step, name):
    """None if there is no other, as for a host's only device."""
    value = step.values[name]
    drawn = (str(WRONG[value.type](random, network, step, value.text)) for _ in range(20))
    return next((text for text in drawn if text != value.text), None)
