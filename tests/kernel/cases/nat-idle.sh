# A masqueraded connection is idle for longer than conntrack's timeout. The next segment is INVALID, and is dropped.
FILTER='tcp port 5432'
setup() {
  ip netns exec router iptables -t nat -A POSTROUTING -o right -j MASQUERADE
  ip netns exec router iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP
  ip netns exec router sysctl -qw net.netfilter.nf_conntrack_tcp_{loose=0,timeout_established=3}
  serve server tcp 5432 TCP-LISTEN:5432,reuseaddr,fork PIPE
}
traffic() { pause_between_requests TCP:10.0.2.2:5432 6; }
cure() { ip netns exec router sysctl -qw net.netfilter.nf_conntrack_tcp_timeout_established=900; }
