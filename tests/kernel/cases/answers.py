"""What a user needs to be told in each case."""

import re
from typing import NamedTuple, Optional


class Loss:
    """A drop or a failed call. Its texts have each of `words`, its check each of `check`, and what
    that prints each of `prints`.

    A word is a regular expression that must not stand inside a longer name or number.
    """

    def __init__(self, cause, netns, *words, check=(), prints=()):
        self.cause, self.netns, self.words, self.check, self.prints = cause, netns, words, check, prints

    def __repr__(self):
        return f"{self.cause} in {self.netns}"

    def is_like(self, verdict):
        return verdict["netns"] == self.netns and self.cause in (
            verdict["cause"],
            f"{verdict['cause']}/{verdict['subcause']}",
        )

    def lacking_in(self, verdict, printed):
        rule, check = verdict["rule"] or {}, verdict["check"] or ""
        number = f"rule {rule['number']}" if rule.get("number") else None
        of_rule = (
            rule.get("table"),
            " > ".join(rule.get("jumps", ())),
            rule.get("chain"),
            number,
            rule.get("text"),
        )
        text = "\n".join(
            filter(None, (verdict.get("call"), verdict["headline"], verdict["explanation"], *of_rule, check))
        )
        wanted = [(word, text) for word in self.words] + [(word, check) for word in self.check]
        wanted += [(word, printed) for word in self.prints if printed is not None]
        return [word for word, where in wanted if not re.search(rf"(?<!\w)(?:{word})(?!\w)", where)]


class Answer(NamedTuple):
    losses: tuple = ()
    consequences: tuple = ()  # may be shown too
    has_routine_drops: bool = False
    finding: Optional[Loss] = None  # if it is not the first of the losses
    blamed: Optional[list] = None  # its decisions that are: each a kind, a namespace, and a part of the text
    root_cause: Optional[str] = None  # of the finding, if the case has one to give
    outcome: Optional[str] = None  # of the finding's conversation
    connections: int = 1  # that complete, in a healthy case without notes
    notes: tuple = ()  # each of these is a note of a healthy case; its `consequences` may be dropped


def answer(*losses, **more):
    return Answer(losses, **more)


ANSWERS = {
    "blackhole-table": answer(
        Loss(
            "blackhole-route",
            "router",
            "blackhole",
            "table 100",
            "rule 500",
            check=["table 100"],
            prints=["blackhole default"],
        ),
    ),
    "bond-backup": answer(Loss("bond-inactive-port", "router", "left", "bond0", "inactive|backup")),
    "bridge-forward-policy": answer(
        Loss("firewall-policy", "router", "filter", "FORWARD", "bridge-nf-call-iptables")
    ),
    "bridge-vlan": answer(
        Loss("bridge-vlan", "router", "VLAN 20", "left", "br0", "bridge vlan add dev left vid 20"),
        consequences=[Loss("neighbour-failed", "client")],
    ),
    "buried-in-noise": answer(
        Loss("firewall-rule", "router", "-A FORWARD -p tcp -j DROP"), has_routine_drops=True
    ),
    "cgnat-reply": answer(
        Loss("firewall-rule", "client", "vpn-input", "-s 100.64.0.0/10", "-j DROP", prints=["100.64.0.0/10"]),
        blamed=[],
    ),
    "cgroup-egress": answer(
        Loss(
            "socket-filter",
            "client",
            "deny_all",
            "/logind.service",
            "IPAddressDeny",
            check=["bpftool cgroup"],
            prints=["deny_all"],
        ),
    ),
    "connect-no-route": answer(
        Loss("no-route", "client", "connect by socat: ENETUNREACH", "no route to 10.0.2.2", check=["route"]),
    ),
    "conntrack-window": answer(
        Loss("no-socket/conntrack-invalid", "router", "INVALID", "window", "nf_conntrack_tcp_be_liberal"),
        consequences=[Loss("no-socket/no-connection", "server")],
    ),
    "dhcp-checksum": answer(
        finding=Loss(
            "dhcp/offer-ignored",
            "router",
            "offers of 192.168.122.1",
            "went on asking",
            "into vnet0",
            "checksum left to offload",
            "--checksum-fill",
            prints=["tx-checksumming: on"],
        ),
        root_cause="unfinished-checksum",
    ),
    "dns-refused": answer(
        finding=Loss("dns-error", "client", r"app\.test \(A\)", "REFUSED"), outcome="completed"
    ),
    "dns-aaaa-ignored": answer(
        finding=Loss(
            "unanswered", "server", "reads AAAA queries", "answers A", "shop.example", "empty answer"
        ),
        root_cause="query-type-ignored",
    ),
    "far-silence": answer(finding=Loss("unanswered", "client", "left client through eth0"), blamed=[]),
    "forwarding-ignores-ra": answer(
        Loss("no-route", "client", "fd00:2::2"),
        finding=Loss(
            "no-route",
            "client",
            "no IPv6 default route",
            "ignores the router advertisements on eth0",
            "eth0 forwards",
            "net.ipv6.conf.eth0.accept_ra=2",
        ),
        root_cause="ra-ignored",
    ),
    "ipsec-masquerade": answer(
        Loss("no-route", "server"),
        finding=Loss("no-route", "server", "IPsec policy", "NAT in router", "Exempt"),
        root_cause="nat-before-ipsec",
        blamed=[("nat", "router", "-j MASQUERADE")],
    ),
    "ipvs-idle": answer(
        Loss("no-socket/no-connection", "router"),
        finding=Loss(
            "no-socket",
            "router",
            "IPVS entry in router expired",
            r"idle for \d.\d s",
            "TCP timeout of IPVS is 3 s",
            "10.0.2.2:5432",
            "keepalives",
            "ipvsadm --set",
        ),
        root_cause="state-expired",
        outcome="reset",
    ),
    "missing-masquerade": answer(
        finding=Loss(
            "unanswered", "server", "source 10.0.1.2 untranslated", "masquerade there", "give server a route"
        ),
        root_cause="way-back",
        blamed=[("nat", "router", "10.0.1.2"), ("route", "server", "no route to 10.0.1.2 through eth0")],
    ),
    "multicast-join-device": answer(
        Loss("not-subscribed", "server"),
        finding=Loss("not-subscribed", "server", "joined 239.1.2.3 on eth0", "arrive on eth1"),
        root_cause="joined-elsewhere",
        blamed=[("group", "server", "239.1.2.3 dev eth0")],
    ),
    "nat-idle": answer(
        Loss("firewall-rule", "router", "INVALID", "no entry"),
        finding=Loss(
            "firewall-rule",
            "router",
            "conntrack entry in router expired",
            "nf_conntrack_tcp_timeout_established is 3 s",
            prints=["nf_conntrack_tcp_timeout_established = 3"],
        ),
        root_cause="state-expired",
    ),
    "overlay-wrong-interface": answer(
        Loss("no-route/discarded", "client"),
        finding=Loss("no-route", "client", "flannel.1", "remote 192.168.121.15", "own address"),
        root_cause="own-address-as-remote",
        blamed=[("bridge", "client", "dst 192.168.121.15")],
    ),
    "policy-mark": answer(
        Loss("firewall-rule", "router", "pod-in-right", "end of tier"),
        finding=Loss("firewall-rule", "router", "end of tier", "No rule of pol-in-Xk3v9"),
        root_cause="missing-rule",
        blamed=[("firewall", "router", "no rule of pol-in-Xk3v9")],
    ),
    "stale-dnat-rule": answer(
        Loss("neighbour-failed", "router", "10.0.2.7"),
        finding=Loss("neighbour-failed", "router", "NAT rule to 10.0.2.7:80", "10.0.2.2:80", "Delete"),
        root_cause="shadowed-rule",
        blamed=[("nat", "router", "dnat ip to 10.0.2.7:80")],
    ),
    "subnet-overlap": answer(
        Loss("neighbour-failed", "server", "br-apps"),
        finding=Loss("neighbour-failed", "server", "not back out of eth0", "Renumber br-apps"),
        root_cause="overlapping-prefix",
        blamed=[("address", "server", "172.18.0.1/16 dev br-apps")],
    ),
    "udp-reply-source": answer(
        Loss("no-socket", "client"),
        finding=Loss(
            "no-socket", "client", "went to 10.0.2.1", "came from 10.0.1.1", "socat", "Bind it to 10.0.2.1"
        ),
        root_cause="reply-source",
    ),
    "far-loss": answer(
        finding=Loss(
            "unseen-loss/outbound", "client", "10.0.2.2", "left eth0", "[6-9]%", "no drops or errors"
        ),
        outcome="completed",
    ),
    "far-small-window": answer(
        finding=Loss("slow-transfer/receive-window", None, "receive window", "10.0.2.2", "network was not"),
        outcome="completed",
    ),
    "fixed-send-buffer": answer(
        finding=Loss("slow-transfer/send-buffer", "client", "SO_SNDBUF to 16,384"), root_cause="socket-option"
    ),
    "keepalive-reuse": answer(
        finding=Loss("unanswered/idle-close", "server", r"after 1\.\d s", "keep-alive time-out longer"),
        consequences=[Loss("socket-closed", "server"), Loss("no-socket", "server")],
        root_cause="keep-alive-timeout",
        outcome="unanswered",
    ),
    "nagle-stall": answer(
        finding=Loss("slow-transfer/nagle", "client", "delayed ACK", r"[45]\d ms each", "TCP_NODELAY"),
        root_cause="socket-option",
    ),
    "slow-last-tier": answer(
        finding=Loss("delay/application", "server", "to 127.0.0.1:6379 waited", "10.0.1.1:80"),
        consequences=[Loss("socket-closed", "router"), Loss("no-socket", "router")],
    ),
    "slow-redis": answer(
        finding=Loss("delay/application", "server", "to 127.0.0.1:6379 waited", "redis-server", "nginx"),
        consequences=[Loss("socket-closed", "router"), Loss("no-socket", "router")],
    ),
    "worker-closes": answer(
        finding=Loss("unanswered/closed", "server", "10.0.2.2:8000", "without a reply", "status 1"),
        root_cause="process-exited",
        outcome="unanswered",
    ),
    "far-prohibited": answer(
        finding=Loss(
            "icmp-error/communication-prohibited",
            "client",
            "10.0.2.2:7005",
            "10.0.1.1 refused it as administratively prohibited",
        ),
        outcome="never-connected",
    ),
    "hairpin-port": answer(
        Loss("no-target/hairpin-off", "router", "br0", "bridge link set dev left hairpin on")
    ),
    "healthy-containers": answer(has_routine_drops=True),
    "healthy-dhcp": answer(connections=0, has_routine_drops=True),
    "healthy-haproxy-checks": answer(
        notes=[Loss("reset", "client", "after the server had replied")],
        consequences=[
            Loss(cause, netns)
            for cause in ("no-socket/no-connection", "socket-closed")
            for netns in ("client", "server")
        ],
    ),
    "healthy-ipvs-dsr": answer(notes=[Loss("asymmetric-route", "balancer", "arrived")]),
    "healthy-shaped-upload": answer(
        notes=[Loss("qdisc", "router", "htb > fq_codel", r"3\.\d Mbit/s")],
        consequences=[Loss("qdisc", "router")],
    ),
    "healthy-test-suite": answer(
        notes=[
            Loss("no-socket", "server", "until it was open"),
            Loss("reset", "client", "after the server had replied"),
        ],
        consequences=[
            Loss("no-socket", "server"),
            Loss("socket-closed", "server"),
            Loss("no-socket", "client"),
            Loss("socket-closed", "client"),
        ],
    ),
    "healthy-http": answer(),
    "healthy-keepalive": answer(),
    "legacy-rule": answer(
        Loss(
            "firewall-legacy",
            "router",
            "FORWARD > GUARD",
            "rule 2",
            "-A GUARD -p udp -m udp --dport 9000 -j DROP",
            check=["iptables-legacy"],
            prints=["9000"],
        ),
    ),
    "loopback-listener": answer(
        Loss("no-socket", "server", "socat", "80", "127.0.0.1", prints=["127.0.0.1:80"])
    ),
    "mtu-black-hole": answer(
        Loss("too-big", "router", "1300"),
        Loss("firewall-rule", "router", "-A OUTPUT -p icmp -j DROP"),
        consequences=[Loss("purged/out-of-order", "client")],
        finding=Loss("too-big", "router", "1300", "stalled", "ICMP", "-A OUTPUT -p icmp -j DROP"),
        outcome="stalled",
    ),
    "nat-loopback": answer(
        Loss("no-socket/nat-bypassed", "client", "10.0.1.3", "198.51.100.1", "router", "SNAT")
    ),
    "netem-delay": answer(
        finding=Loss("delay/qdisc", "router", r"3\d\d ms", "netem", "right", prints=["delay 300ms"])
    ),
    "nfqueue-no-listener": answer(
        Loss(
            "nfqueue", "router", "FORWARD", "NFQUEUE", "queue 3", "[Nn]obody|[Nn]o program", "--queue-bypass"
        ),
    ),
    "ovs-drop-flow": answer(
        *(
            Loss(
                f"openvswitch/{subcause}",
                "router",
                check=["ovs-appctl ofproto/trace"],
                prints=["nw_dst=10.0.1.3, priority 100"],
            )
            for subcause in ("never-returned", "flow")
        ),
    ),
    "own-source": answer(Loss("martian", "client", "10.0.1.2", "SNAT", "accept_local")),
    "proxy-arp-no-route": answer(
        Loss("neighbour-failed", "client", "router", "no route", "192.0.2.1"), blamed=[]
    ),
    "reply-dropped": answer(
        Loss("firewall-rule", "router", "-A FORWARD -i right -j DROP"),
        consequences=[Loss("tcp-duplicate/repeated-syn", "server")],
        finding=Loss("firewall-rule", "router", "reply", "SYN had arrived", "-A FORWARD -i right -j DROP"),
        outcome="never-connected",
    ),
    "route-localnet": answer(Loss("martian", "server", "127.0.0.1", "net.ipv4.conf.eth0.route_localnet=1")),
    "rule-prohibit": answer(
        Loss(
            "unreachable-route",
            "router",
            "rule 500",
            "from 10.0.1.2 prohibit",
            prints=["from 10.0.1.2 prohibit"],
        ),
    ),
    "snat-clash": answer(
        Loss(
            "conntrack",
            "router",
            "no free source port",
            "insert_failed",
            "more ports",
            "--random-fully",
            prints=["insert_failed=[1-9]"],
        ),
    ),
    "tls-version": answer(
        finding=Loss(
            "tls-alert/protocol-version",
            "server",
            "the server ended the handshake",
            "protocol_version",
            "openssl in server",
            "no version of TLS in common",
        ),
        consequences=[Loss("no-socket/no-connection", "server"), Loss("socket-closed", "server")],
    ),
    "veth-mtu": answer(Loss("peer-refused", "router", "1402", "eth0", "server", "right")),
    "vip-stale-arp": answer(
        Loss("forwarding-off", "standby"),
        finding=Loss("forwarding-off", "standby", "neighbour entry for 10.0.2.100 in router", "is on server"),
        root_cause="stale-neighbour",
        blamed=[("neighbour", "router", "10.0.2.100 dev lan")],
    ),
    "vrf-listener": answer(Loss("no-socket", "server", "179", "blue", "net.ipv4.tcp_l3mdev_accept")),
    "vtep-mac": answer(Loss("other-host", "server", "02:00:00:00:00:02", "vx0", "02:00:00:00:00:99")),
    "wireguard-source": answer(
        Loss("wireguard", "server", "wg0", "10.9.0.1", "AllowedIPs", prints=["10.9.0.7/32"])
    ),
    "zero-window": answer(finding=Loss("zero-window", "server", "socat", "did not read"), outcome="stalled"),
}
