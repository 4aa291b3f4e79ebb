# A pod calls a service whose back end is the pod itself. After DNAT the frame would have to leave by the
# bridge port that it came in on, and that port's hairpin flag is off.
FILTER='tcp port 80'
setup() {
  modprobe br_netfilter
  ip -n router -batch - <<END
address flush dev left
link add br0 type bridge
link set left master br0
address add 10.0.1.1/24 dev br0
link set br0 up
END
  ip netns exec router sysctl -qw net.bridge.bridge-nf-call-iptables=1
  ip netns exec router nft 'table ip nat {
    chain pre { type nat hook prerouting priority dstnat; ip daddr 10.96.0.10 dnat to 10.0.1.2; }
    chain post { type nat hook postrouting priority srcnat; ip saddr 10.0.1.2 ip daddr 10.0.1.2 masquerade; }; }'
  serve client tcp 80 TCP-LISTEN:80 SYSTEM:'echo ok'
}
traffic() { fetch 10.96.0.10:80; }
cleanup() { modprobe -r br_netfilter; }
