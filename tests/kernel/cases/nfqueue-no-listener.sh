# A rule sends packets to a netfilter queue whose program is not running.
FILTER='icmp'
setup() { ip netns exec router iptables -A FORWARD -j NFQUEUE --queue-num 3; }
traffic() { ip netns exec client ping -q -c1 -W2 10.0.2.2 >/dev/null; }
