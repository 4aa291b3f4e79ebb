# A routing rule, not a route, refuses the packet.
FILTER='icmp'
setup() { ip -n router rule add priority 500 from 10.0.1.2 prohibit; }
traffic() { ip netns exec client ping -q -c1 -W2 10.0.2.2 >/dev/null; }
