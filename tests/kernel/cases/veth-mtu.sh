# The container's end of a veth has MTU 1402 and the host's end 1500, so a larger packet is neither fragmented
# nor refused with ICMP.
FILTER='icmp'
setup() { ip -n server link set eth0 mtu 1402; }
traffic() { ip netns exec client ping -q -c1 -W2 -M dont -s 1420 10.0.2.2 >/dev/null; }
