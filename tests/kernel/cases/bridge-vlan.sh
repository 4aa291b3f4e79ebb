# The bridge filters VLANs, and the uplink was never made a member of the VLAN.
FILTER='icmp'
setup() {
  ip -n router -batch - <<END
link add br0 type bridge vlan_filtering 1
link set left master br0
link set right master br0
link set br0 up
END
  bridge -n router vlan add dev right vid 20
  local ns n
  for ns in client:1 server:2; do
    IFS=: read -r ns n <<<"$ns"
    ip -n "$ns" -batch - <<END
link add link eth0 name eth0.20 type vlan id 20
address add 10.0.20.$n/24 dev eth0.20
link set eth0.20 up
END
  done
}
traffic() { ip netns exec client ping -q -c1 -W4 10.0.20.2 >/dev/null; }
