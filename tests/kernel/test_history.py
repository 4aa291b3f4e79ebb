"""The history of changes against what the tools list. Nothing is traced."""

import contextlib
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pktrace.config.changes import history as module
from pktrace.config.changes.entries import FIREWALL, ROUTES, FirewallRule
from pktrace.config.changes.history import History
from pktrace.config.namespace import Namespace
from pktrace.config.survey import survey
from pktrace.subsystems.ip.fib import DEFAULT_RULES, Route, RoutingRule
from tests.kernel.support import wait_until

pytestmark = pytest.mark.quick_on("6.1")
RULES = """ip saddr 10.0.0.0/8 tcp dport { 22, 80-90 } ct state established,new accept
ip saddr 10.1.1.1 ip daddr 10.2.2.0/23 udp sport 1 udp dport 2 iifname "e*" drop
ip saddr != @banned oifname != "right" meta mark & 0x00000003 == 0x00000001 meta mark set 0x00000007
ip6 daddr fd00::/61 tcp dport 1000-2000 drop
udp dport 9 reject
ip daddr { 10.0.0.1, 10.0.1.0/24, 10.0.3.1-10.0.3.9 } tcp sport >= 1024 jump side
meta l4proto udp ip daddr != 10.0.0.0/16 log return
meta l4proto { tcp, udp } th dport 53 counter goto side""".splitlines()


@contextlib.contextmanager
def listening(namespace):
    """Yields a function that surveys it."""

    def surveyed(*addresses):
        found = survey([namespace.inode], addresses, history)
        return Namespace(namespace.inode, found.namespaces[namespace.inode])

    def is_heard():
        namespace.run("ip rule add pref 1 lookup 1; ip rule del pref 1")
        return surveyed().changes.entries

    with History() as history:
        wait_until(is_heard)
        yield surveyed


def added(config, kind):
    return [each.after for each in config.changes.entries if isinstance(each.after, kind)]


def test_a_rule_is_put_into_the_words_that_nft_has_for_it(net):
    with listening(net.router) as surveyed:
        rules = "\n".join(RULES)
        net.router.nft(
            f"table inet t {{ set banned {{ type ipv4_addr; }}; chain side {{ }}; chain c {{ {rules}; }}; }}"
        )
        net.router.nft("add rule inet t c ip saddr . tcp dport { 10.0.0.1 . 5 } fib daddr type local drop")
        *decoded, unknown = added(surveyed(), FirewallRule)

    listed = net.router.run("nft -as list chain inet t c")
    assert len(decoded) == len(RULES)
    assert [each.text for each in decoded if f"\t{each.text} # handle {each.handle}\n" not in listed] == []
    assert unknown.text.endswith("... drop") and "10.0.0.1" not in unknown.text


def test_routes_and_routing_rules_are_those_that_ip_lists(net):
    net.router.run("ip address add fd09::1/64 dev right nodad")
    with listening(net.router) as surveyed:
        net.router.run("""ip route add 10.7.0.0/16 via 10.0.2.2 src 10.0.2.1 metric 5 table 1000
            ip route add 10.7.0.1 nexthop via 10.0.2.2 nexthop via 10.0.1.2
            ip route add 10.7.0.0/24 via inet6 fd09::2; ip route add unreachable default table 9
            ip route add 10.8.0.0/16 dev left; ip route add fd07::/48 via fd09::2
            ip route add blackhole fd07::/64
            ip rule add pref 5 not from 10.0.0.0/8 to 10.7.0.1 fwmark 4/6 iif left lookup 1000
            ip rule add pref 6 ipproto tcp dport 80-90 sport 7 uidrange 5-6 oif right goto 8
            ip rule add pref 7 lookup main suppress_prefixlength 0; ip rule add pref 8 prohibit
            ip rule add pref 9 tos 0x10 lookup 3; ip rule add pref 10 l3mdev""")
        config = surveyed("10.7.0.1", "fd07::1")

    listed = {*config.routes_to("10.7.0.1"), *config.routes_to("fd07::1")}
    assert set(added(config, Route)) == listed and len(listed) == 6
    assert added(config, RoutingRule)[-6:] == [each for each in config.rules("") if each not in DEFAULT_RULES]


def test_what_leaves_all_as_it_was_is_no_change(net):
    rules = "table ip t { chain c { type filter hook input priority 0; tcp dport { 1, 2 } counter drop; }; }"
    net.router.nft(rules)
    net.router.run("iptables-nft -A INPUT -p tcp --dport 9 -j DROP; iptables-nft-save | iptables-nft-restore")
    with listening(net.router) as surveyed:
        net.router.nft(f"delete table ip t; {rules}")
        net.router.run("""iptables-nft-save | iptables-nft-restore; ip link set left alias other
            ip address replace 10.0.1.1/24 dev left valid_lft 900 preferred_lft 900""")
        entries = surveyed().changes.entries

    assert [each for each in entries if not isinstance(each.subject, RoutingRule)] == []


def test_a_process_is_named_only_while_it_has_the_socket(net):
    def add_a_rule(link):
        link.send(struct.pack("=IHHII8BI", 28, 32, 0x405, 1, 0, socket.AF_INET, 0, 0, 0, 7, 0, 0, 1, 0))
        link.recv(1000)
        with ThreadPoolExecutor(1) as pool:  # so this process itself is never in the namespace
            return str(pool.submit(surveyed).result().changes.entries[-1].author)

    with listening(net.router) as surveyed:
        own, other = (net.router.socket(socket.AF_NETLINK, socket.SOCK_RAW) for _ in range(2))
        own.bind((os.getpid(), 0))
        other.bind((1, 0))  # as process 1 of a container has it

        with open("/proc/self/comm") as name:
            assert add_a_rule(own) == f"{name.read().strip()}[{os.getpid()}]"
        assert add_a_rule(other) == "netlink port 1"


def test_many_changes_of_one_kind_are_bounded_and_displace_no_other(net, monkeypatch):
    monkeypatch.setattr(module, "MAX_PER_TOPIC", 20)
    with listening(net.router) as surveyed:
        net.router.nft("table ip t { chain c { udp dport 1 drop; }; }")
        since = time.time_ns()
        net.router.run(
            "ip -batch -", input="".join(f"route add blackhole default table {n}\n" for n in range(1, 60))
        )
        config = surveyed("10.7.0.1")

    assert [each.table for each in added(config, Route)] == [str(n) for n in range(40, 60)]
    assert [each.text for each in added(config, FirewallRule)] == ["udp dport 1 drop"]
    assert config.changes.has_missed(ROUTES, since) and not config.changes.has_missed(FIREWALL, 0)
