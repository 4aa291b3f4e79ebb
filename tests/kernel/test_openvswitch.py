"""Packets through Open vSwitch's datapath and its daemon. The router's two ports are in a bridge, br0."""

import socket
import subprocess

import pytest

from tests.kernel.support import brief, tracing, wait_until

MODULES = "openvswitch 8021q vxlan"
# On 6.1 the module switches connection tracking on in every namespace, also for the other scenarios.
# Its case runs there by itself, in `./check field`.
pytestmark = pytest.mark.kernels("6.12", "6.17", "7.2", "7.3")
SERVER, SERVER6 = "10.0.1.3", "fd00:1::3"


class Switch:
    def __init__(self, net, folder):
        self.run = net.router.run
        self.run(f"ovsdb-tool create {folder}/conf.db /usr/share/openvswitch/vswitch.ovsschema")
        with net.router.entered():
            self.database = subprocess.Popen(
                ["ovsdb-server", "-vconsole:off", f"--remote=punix:{folder}/db.sock"]
            )
            self.run("ovs-vsctl --retry --timeout 60 --no-wait init")
            self.daemon = subprocess.Popen(["ovs-vswitchd", "-vconsole:off", "--pidfile"])
        self.run("""ip address flush dev left; ip address flush dev right
            ovs-vsctl --timeout 60 add-br br0 -- add-port br0 left -- add-port br0 right""")
        # Neighbours are fixed, so that each test's own packet is the first that the switch sees.
        net.server.run(f"""ip link set eth0 address 02:00:00:00:00:03
            ip address add {SERVER}/24 dev eth0; ip address add {SERVER6}/64 dev eth0 nodad""")
        net.client.run(f"""ip neigh add {SERVER} lladdr 02:00:00:00:00:03 dev eth0
            ip neigh add {SERVER6} lladdr 02:00:00:00:00:03 dev eth0""")

    def rules(self, *rules):
        self.run("ovs-ofctl -O OpenFlow13 add-flows br0 -", input="\n".join(rules))

    def close(self):
        for process in (self.daemon, self.database):
            process.kill()
            process.wait()


@pytest.fixture
def switch(net, tmp_path, monkeypatch, request):
    if "scene" in request.fixturenames:
        request.getfixturevalue("scene")  # which first sends through the router
    for name in ("OVS_RUNDIR", "OVS_LOGDIR", "OVS_DBDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    made = Switch(net, tmp_path)
    yield made
    made.close()


def checked(verdict):
    return subprocess.run(
        ["bash", "-ec", verdict["check"]], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def drops(scene, count):
    scene.wait(lambda packets: sum(packet["verdict"]["kind"] == "dropped" for packet in packets) >= count)
    return [packet["verdict"] for packet in scene.with_verdict("dropped")]


def send_until_a_flow_has_it(net, switch, address, port):
    sender = net.client.send(address, port)
    wait_until(lambda: f"dst={port})" in switch.run("ovs-dpctl dump-flows"))
    sender.sendto(b"again", (address, port))


def test_a_rule_drops_the_first_packet_in_the_daemon_and_the_next_in_the_datapath(net, scene, switch):
    switch.rules(f"priority=77,udp,nw_dst={SERVER},tp_dst={scene.port},actions=drop")
    send_until_a_flow_has_it(net, switch, SERVER, scene.port)

    first, second = drops(scene, 2)
    assert [(v["cause"], v["subcause"], v["netns"]) for v in (first, second)] == [
        ("openvswitch", "never-returned", "router"),
        ("openvswitch", "flow", "router"),
    ]
    assert first["check"] == second["check"] and "priority 77" in checked(first)


def test_a_packet_that_comes_back_is_one_story(net, scene, switch):
    switch.rules(f"udp,tp_dst={scene.port},actions=output:right,mod_nw_tos:8,ct(commit)")
    receiver = net.server.bound(SERVER, scene.port)
    send_until_a_flow_has_it(net, switch, SERVER, scene.port)
    assert (receiver.recv(9), receiver.recv(9)) == (b"hello", b"again")

    up = scene.with_verdict("consumed")[0]
    back = scene.linked(up, "continued-by")
    assert (up["verdict"]["cause"], scene.linked(back, "continues")["id"]) == ("upcall", up["id"])
    scene.wait(lambda packets: sum(packet["verdict"]["kind"] == "delivered" for packet in packets) == 2)
    assert [brief(packet) for packet in scene.packets() if packet["verdict"]["kind"] == "dropped"] == []


@pytest.mark.quick_on("6.12")
def test_the_check_fits_ipv6_a_vlan_tcp_and_a_tunnel(net, scene, switch):
    switch.run("""ip address add 10.0.1.1/24 dev br0; ip link set br0 up
        ovs-vsctl add-port br0 vx -- set interface vx type=vxlan options:remote_ip=flow options:key=flow""")
    switch.rules(
        f"priority=71,udp6,ipv6_dst={SERVER6},actions=drop",
        "priority=72,tcp,dl_vlan=20,tcp_flags=+syn,actions=drop",
        "priority=73,udp,tun_id=5,tun_src=10.0.1.2,actions=drop",
    )
    net.client.run("""ip neigh flush all; ip link add link eth0 name tagged up type vlan id 20
        ip link add vx up type vxlan id 5 remote 10.0.1.1 dstport 4789
        ip address add 10.0.20.1/24 dev tagged; ip neigh add 10.0.20.2 lladdr 02:00:00:00:00:03 dev tagged
        ip address add 10.0.30.1/24 dev vx; ip neigh add 10.0.30.2 lladdr 02:00:00:00:00:03 dev vx""")
    net.client.send(SERVER6, scene.port)
    with net.client.socket(kind=socket.SOCK_STREAM) as caller:
        caller.setblocking(False)
        caller.connect_ex(("10.0.20.2", scene.port))
    net.client.send("10.0.30.2", scene.port)

    for verdict, priority in zip(drops(scene, 3), (71, 72, 73)):
        assert f"priority {priority}" in checked(verdict), verdict


@pytest.mark.quick_on("6.12")
def test_a_port_with_a_small_mtu_a_meter_and_a_port_that_is_down(net, scene, switch):
    switch.run("ip link set right mtu 1300")
    switch.run("ovs-ofctl -O OpenFlow13 add-meter br0 meter=1,pktps,band=type=drop,rate=1")
    switch.rules(
        "udp,tp_src=1,actions=output:right",
        "udp,tp_src=2,actions=meter:1,output:right",
        "udp,tp_src=3,actions=LOCAL",
    )
    net.server.bound(SERVER, scene.port)
    for port, size, count in ((1, 1400, 1), (3, 1, 1), (2, 1, 5)):
        sender = net.client.bound("10.0.1.2", port)
        for _ in range(count):
            sender.sendto(bytes(size), (SERVER, scene.port))
        wait_until(lambda port=port: f"udp(src={port}" in switch.run("ovs-dpctl dump-flows"))
    for _ in range(5):
        sender.sendto(b"", (SERVER, scene.port))

    wanted = {
        1: ("too-big", "ovs-port", 1300),
        2: ("openvswitch", "meter", None),
        3: ("device-down", "ovs-port", None),
    }

    def found(packets):
        verdicts = ((packet["flow"]["sport"], packet["verdict"]) for packet in packets)
        return {port: (v["cause"], v["subcause"], v["mtu"]) for port, v in verdicts if v["kind"] == "dropped"}

    scene.wait(lambda packets: len(found(packets)) == 3)
    assert found(scene.packets()) == wanted


@pytest.mark.quick_on("7.3")
def test_a_daemon_that_has_died(net, scene, switch):
    switch.run("ovs-appctl revalidator/purge")
    switch.daemon.kill()
    switch.daemon.wait()
    switch.run("ovs-dpctl del-flows")
    net.client.send(SERVER, scene.port)
    assert scene.dropped("openvswitch", "router")["verdict"]["subcause"] == "upcall-failed"


@pytest.mark.long
def test_drops_only_shows_both_drops_and_no_packet_that_came_back(net, switch):
    switch.rules("udp,tp_dst=8,actions=drop", "udp,tp_dst=9,actions=output:right")
    net.server.bound(SERVER, 9)  # and never read, so that the packet is still alive at the end
    with tracing("--drops", "udp dst portrange 8-9") as trace:
        for port in (9, 8):
            send_until_a_flow_has_it(net, switch, SERVER, port)
        trace.wait_for(lambda packets: len(packets) >= 2)
    assert sorted((packet["flow"]["dport"], packet["verdict"]["subcause"]) for packet in trace.packets) == [
        (8, "flow"),
        (8, "never-returned"),
    ]


@pytest.mark.quick_on()
def test_a_zone_that_is_at_its_limit_of_connections(net, scene, switch):
    switch.run("ovs-appctl dpctl/ct-set-limits zone=5,limit=1")
    switch.rules(f"udp,tp_dst={scene.port},actions=ct(commit,zone=5),output:right")
    receiver = net.server.bound(SERVER, scene.port)
    send_until_a_flow_has_it(net, switch, SERVER, scene.port)
    receiver.recv(9)
    net.client.send(SERVER, scene.port)

    [verdict] = drops(scene, 1)
    assert (verdict["cause"], verdict["subcause"]) == ("openvswitch", "action-failed"), verdict
    assert "zone=5" in checked(verdict)
