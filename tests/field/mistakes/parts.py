"""Healthy networks. Each part sets one up, and gives the client's namespace and what it connects to."""

from functools import partial

from tests.field.mistakes import keys
from tests.field.mistakes.builder import Builder, values
from tests.field.mistakes.firewalls import FLAVOURS, Firewall
from tests.field.mistakes.steps import FIRST_TIMED
from tests.field.mistakes.tuning import timed

MODULES = """veth bridge 8021q vxlan vrf wireguard esp4 xfrm_user authenc echainiv ip_vs_rr nf_tables
    nft_ct nft_nat nft_masq nft_chain_nat nft_reject_ipv4 nft_reject_ipv6 nft_compat iptable_filter
    iptable_nat iptable_mangle xt_tcpudp xt_conntrack xt_nat xt_MASQUERADE xt_mark ipt_REJECT"""


def serve(net, end, *, may_guard=True):
    port = net.port()
    if may_guard and net.version == 4 and net.chance(0.15):
        Firewall(net, end.netns).guard("input", port=port)
    net.listen(end, port)
    return port


def behind(net, host, router):
    """A host on a link of its own, with its default route there."""
    end, gateway = net.link(host, router)
    net.route(host, "default", gateway.address)
    return end, gateway


def routed(net):
    client, first, server = net.namespaces("client", "router", "server")
    last = net.namespaces("core")[0] if net.chance() else first
    source, near = net.link(client, first)
    target, far = net.link(server, last)
    net.reach(client, target.prefix, near)
    net.reach(server, source.prefix, far)
    if last != first:
        one, other = net.link(first, last)
        net.route(first, target.prefix, other.address)
        net.reach(last, source.prefix, one)
    net.forward(*dict.fromkeys((first, last)))
    if net.chance(0.3):
        mac = f"02:00:00:00:{net.number():02x}:{net.number():02x}"
        template = f"link set {target.device} address $mac"
        net.add("device", server, "ip", template, values(mac=mac), device=target.device)
        given = values(address=target.address, mac=mac, device=far.device)
        net.add("neighbour", last, "ip", "neighbour add $address lladdr $mac dev $device", given)
    port = serve(net, target)
    if net.version == 6 and net.chance():
        Firewall(net, first, "nft").guard("forward", address=target.address, port=port)
    return client, target.address, port


def published(net, flavour):
    client, gateway, server = net.namespaces("client", "gateway", "server")
    _, outside = net.link(client, gateway)
    target, inside = behind(net, server, gateway)
    net.forward(gateway)
    public, port = net.port(), serve(net, target, may_guard=False)
    firewall = Firewall(net, gateway, flavour)
    where = {"address": outside.address} if net.chance() else {"device_in": outside.device}
    firewall.rule("nat", "prerouting", "dnat", **where, port=public, address_to=target.address, port_to=port)
    way = {"device_out": inside.device} if net.chance() else {}
    firewall.guard("forward", **way, address=target.address, port=port)
    return client, outside.address, public


def hide(net, firewall, source, outside):
    action, given = ("masquerade", {}) if net.chance(0.6) else ("snat", {"address_to": outside.address})
    firewall.rule("nat", "postrouting", action, prefix=source.prefix, device_out=outside.device, **given)


def masquerading(net):
    client, gateway, provider, server = net.namespaces("client", "gateway", "provider", "server")
    source, inside = behind(net, client, gateway)
    outside, _ = behind(net, gateway, provider)
    target, _ = behind(net, server, provider)
    net.forward(gateway, provider)
    firewall = Firewall(net, gateway)
    hide(net, firewall, source, outside)
    if net.chance():
        firewall.guard("forward", device_in=inside.device, device_out=outside.device)
    return client, target.address, serve(net, target)


def new_bridge(net, netns, options=""):
    bridge = net.new_device(netns, "br")
    template = f"link add {bridge} type bridge {options}".strip()
    net.add("bridge", netns, "ip", template, identity=bridge, device=bridge, creates=True)
    net.up(netns, bridge)
    return bridge


def enslave(net, kind, netns, device, master):
    template = f"link set {device} master {master}"
    net.add(kind, netns, "ip", template, identity=f"{device} {master}", device=device)


def vlans(net):
    """Two VLANs with a router on a trunk, or one VLAN across two switches."""
    client, switch, server = net.namespaces("client", "switch", "server")
    bridges = {}

    def plug(netns, port, *numbers, flags=""):
        if netns not in bridges:
            bridges[netns] = new_bridge(net, netns, "vlan_filtering 1")
        enslave(net, "bridge", netns, port, bridges[netns])
        for vlan in numbers:
            template = f"vlan add dev $device vid $vlan {flags}".strip()
            net.add("bridge", netns, "bridge", template, values(device=port, vlan=vlan), device="$device")

    def access(host, netns, vlan):
        device, port = net.cable(host, netns)
        plug(netns, port, vlan, flags="pvid untagged")
        return host, device

    if net.chance():
        (other,), vlan = net.namespaces("edge"), net.number()
        for end in zip((switch, other), net.cable(switch, other)):
            plug(*end, vlan)
        _, target = net.subnet(access(client, switch, vlan), access(server, other, vlan))
        return client, target.address, serve(net, target)
    (router,), numbers = net.namespaces("router"), (net.number(), net.number())
    parent, trunk = net.cable(router, switch)
    plug(switch, trunk, *numbers)
    for host, vlan in zip((client, server), numbers):
        device = net.new_device(router, "vlan")
        template = f"link add link {parent} name {device} type vlan id $vlan"
        net.add("device", router, "ip", template, values(vlan=vlan), device=device, creates=True)
        net.up(router, device)
        target, gateway = net.subnet(access(host, switch, vlan), (router, device))
        net.route(host, "default", gateway.address)
    net.forward(router)
    return client, target.address, serve(net, target)


def underlay(net, one, other):
    """Two hosts that reach each other, directly or through a router."""
    if net.chance():
        return net.link(one, other)
    (router,) = net.namespaces("router")
    (left, near), (right, far) = net.link(one, router), net.link(other, router)
    net.route(one, right.prefix, near.address)
    net.route(other, left.prefix, far.address)
    net.forward(router)
    return left, right


def vxlan(net):
    node, server = net.namespaces("node", "server")
    ends = underlay(net, node, server)
    vni, port, has_entry, places = net.number() * 10, net.port(), net.chance(0.4), []
    for end, peer in (ends, ends[::-1]):
        device = net.new_device(end.netns, "vx", "vxlan")
        given = values(
            vni=vni, address_local=end.address, port=port, address=None if has_entry else peer.address
        )
        template = f"link add {device} type vxlan id $vni local $address_local dstport $port nolearning"
        template += "" if has_entry else " remote $address"
        net.add("tunnel", end.netns, "ip", template, given, identity=device, device=device, creates=True)
        net.up(end.netns, device)
        if has_entry:
            template = f"fdb append 00:00:00:00:00:00 dev {device} dst $address"
            net.add("bridge", end.netns, "bridge", template, values(address=peer.address), device=device)
        places.append((end.netns, device))
    if net.chance():
        (client,), bridge = net.namespaces("client"), new_bridge(net, node)
        device, bridge_port = net.cable(client, node)
        for each in (bridge_port, places[0][1]):
            enslave(net, "bridge", node, each, bridge)
        places[0] = (client, device)
    source, target = net.subnet(*places)
    return source.netns, target.address, serve(net, target, may_guard=False)


def wireguard(net):
    """All the client's traffic goes into the tunnel, by the rules that wg-quick makes."""
    client, router, gateway, server = net.namespaces("client", "router", "gateway", "server")
    behind(net, client, router)
    outside, _ = behind(net, gateway, router)
    target, _ = behind(net, server, gateway)
    net.forward(router, gateway)
    pair, port, mark, table = (
        net.random.sample(range(len(keys.PUBLIC)), 2),
        net.port(),
        net.number(),
        net.number(),
    )
    places = []

    def configure(place, template, identity="", **given):
        netns, device = place
        net.add("tunnel", netns, "wg", template, values(**given), identity=device + identity, device=device)

    for netns, key in zip((client, gateway), pair):
        device = net.new_device(netns, "wg")
        template = f"link add {device} type wireguard"
        net.add("tunnel", netns, "ip", template, identity=device, device=device, creates=True)
        net.up(netns, device)
        places.append((netns, device))
        configure(places[-1], "private-key $private", private=keys.PRIVATE[key])
    source, _ = net.subnet(*places)
    configure(places[0], "fwmark $mark", mark=mark)
    configure(places[1], "listen-port $port", port=port)
    peer, allowed = "peer $public allowed-ips $prefix", net.random.choice(("0.0.0.0/0", target.prefix))
    endpoint = {"address": outside.address, "port": port}
    configure(
        places[0],
        f"{peer} endpoint $address:$port",
        "|$public",
        public=keys.PUBLIC[pair[1]],
        prefix=allowed,
        **endpoint,
    )
    configure(places[1], peer, "|$public", public=keys.PUBLIC[pair[0]], prefix=f"{source.address}/32")
    net.route(client, "default", device=source.device, table=table)
    net.rule(client, 32764, "lookup main suppress_prefixlength 0")
    net.rule(client, 32765, "not fwmark $mark lookup $table", mark=mark, table=table)
    return client, target.address, serve(net, target)


def ipsec(net):
    """A tunnel between two sites, whose own addresses the router between them does not know."""
    client, left, router, right, server = net.namespaces("client", "left", "router", "right", "server")
    sites = behind(net, client, left)[0], behind(net, server, right)[0]
    ends = behind(net, left, router)[0], behind(net, right, router)[0]
    net.forward(left, router, right)
    cipher = "aead rfc4106(gcm(aes)) $secret 128"
    reqid, tunnel = net.number(), "src $address_from dst $address_to proto esp"
    for (source, target), (start, end) in ((sites, ends), (sites[::-1], ends[::-1])):
        outer = {"address_from": start.address, "address_to": end.address, "reqid": reqid}
        state = values(
            **outer,
            spi=hex(net.random.getrandbits(24) + 4096),
            secret=f"0x{net.random.getrandbits(160):040x}",
        )
        policy = values(**outer, prefix_from=source.prefix, prefix_to=target.prefix)
        for netns, direction in ((start.netns, "out"), (end.netns, "fwd")):
            template = f"xfrm state add {tunnel} spi $spi reqid $reqid mode tunnel {cipher}"
            net.add("ipsec", netns, "ip", template, state, identity="$spi")
            template = f"xfrm policy add src $prefix_from dst $prefix_to dir {direction} priority 100"
            template += f" tmpl {tunnel} reqid $reqid mode tunnel"
            net.add("ipsec", netns, "ip", template, policy, identity=f"$prefix_from $prefix_to {direction}")
    return client, sites[1].address, serve(net, sites[1])


def ipvs(net):
    client, balancer, server = net.namespaces("client", "balancer", "server")
    _, front = behind(net, client, balancer)
    target, _ = behind(net, server, balancer)
    net.forward(balancer)
    if net.chance():
        front = net.address(balancer, front.device, net.hosts(1)[0].replace("/24", "/32"))
    public, port = net.port(), serve(net, target)
    # The back ends are added to the service whatever it is called, as a script with variables does.
    given = values(protocol=net.protocol, address=front.address, port=public)
    net.add(
        "ipvs", balancer, "ipvsadm", "--$protocol-service $address:$port", given, identity="$address $port"
    )
    net.add("ipvs", balancer, "ipvsadm", "-r $address:$port -m", values(address=target.address, port=port))
    return client, front.address, public


def uplinks(net):
    """Only the second uplink leads to the server. A mark or the source address chooses it."""
    client, host, first, second, server = net.namespaces("client", "host", "isp1", "isp2", "server")
    source, inside = behind(net, client, host)
    behind(net, host, first)
    outside, provider = net.link(host, second)
    target, _ = behind(net, server, second)
    net.forward(host, first, second)
    port, table, firewall = serve(net, target), net.number(), Firewall(net, host)
    net.route(host, "default", provider.address, table=table)
    if net.chance(0.65):
        mark = net.number()
        firewall.rule("mangle", "prerouting", "mark", device_in=inside.device, port=port, mark=mark)
        net.rule(host, net.number() * 10, "fwmark $mark lookup $table", mark=mark, table=table)
    else:
        net.rule(host, net.number() * 10, "from $prefix lookup $table", prefix=source.prefix, table=table)
    hide(net, firewall, source, outside)
    return client, target.address, port


def vrf(net):
    """A router's two ports are in a VRF, or the server's one."""
    client, router, server = net.namespaces("client", "router", "server")
    holder, table = net.random.choice((router, server)), net.number()
    master = net.new_device(holder, "red", "blue", "vrf")
    template = f"link add {master} type vrf table $table"
    net.add("device", holder, "ip", template, values(table=table), device=master, creates=True)
    net.up(holder, master)

    def link(one, other):
        places = list(zip((one, other), net.cable(one, other)))
        for netns, device in places:
            if netns == holder:
                enslave(net, "device", netns, device, master)
        return net.subnet(*places)

    source, near = link(client, router)
    net.route(client, "default", near.address)
    net.forward(router)
    if holder == server:
        target, far = link(server, router)
        net.route(server, net.random.choice(("default", source.prefix)), far.address, table=table)
        net.protocol = "tcp"  # a UDP server would have to send its reply into the VRF itself
        net.sysctl(server, "net.ipv4.tcp_l3mdev_accept", 1)
    else:
        (core,) = net.namespaces("core")
        one, other = link(router, core)
        target, _ = behind(net, server, core)
        net.route(router, target.prefix, other.address, table=table)
        net.reach(core, source.prefix, one)
        net.forward(core)
    port = net.port()
    net.listen(target, port, anywhere=holder == server)
    return client, target.address, port


PARTS = {
    "routed": routed,
    **{f"published-{flavour}": partial(published, flavour=flavour) for flavour in FLAVOURS},
    "masquerading": masquerading,
    "vlans": vlans,
    "vxlan": vxlan,
    "wireguard": wireguard,
    "ipsec": ipsec,
    "ipvs": ipvs,
    "uplinks": uplinks,
    "vrf": vrf,
    "ipv6": routed,
}
ENCRYPTING = ("wireguard", "ipsec")  # under emulation the CPU would set a transfer's pace


def healthy(seed, prefix="w"):
    is_timed = seed >= FIRST_TIMED
    names = [name for name in PARTS if not (is_timed and name in ENCRYPTING)]
    part = names[seed % len(names)]
    net = Builder(seed, f"{prefix}{seed}", 6 if part == "ipv6" else 4)
    if is_timed:
        net.protocol = "tcp"
    network = net.finish(part, *PARTS[part](net))
    return timed(net.random, network) if is_timed else network
