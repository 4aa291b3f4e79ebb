# A machine calls its own public address. The gateway translates the destination but not the source, so the
# packet comes back with the machine's own address as its source, which is refused whatever rp_filter says.
FILTER='icmp'
setup() {
  ip netns exec client sysctl -qw net.ipv4.conf.{all,eth0}.rp_filter=0
  ip netns exec router iptables -t nat -A PREROUTING -d 198.51.100.1 -j DNAT --to-destination 10.0.1.2
}
traffic() { ip netns exec client ping -q -c1 -W2 198.51.100.1 >/dev/null; }
