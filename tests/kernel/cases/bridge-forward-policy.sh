# Docker loads br_netfilter and sets FORWARD's policy to DROP, which then applies to an unrelated bridge.
FILTER='icmp'
setup() {
  modprobe br_netfilter
  ip -n router -batch - <<END
link add br0 type bridge
link set left master br0
link set right master br0
link set br0 up
END
  ip -n server address add 10.0.1.3/24 dev eth0
  ip netns exec router sysctl -qw net.bridge.bridge-nf-call-iptables=1
  ip netns exec router iptables -P FORWARD DROP
}
traffic() { ip netns exec client ping -q -c1 -W2 10.0.1.3 >/dev/null; }
cleanup() { modprobe -r br_netfilter; }
