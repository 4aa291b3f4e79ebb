# Udev changed the VXLAN device's MAC address after the other nodes had been given the first one.
FILTER='icmp'
setup() {
  local ns me peer
  for ns in client:1:2 server:2:1; do
    IFS=: read -r ns me peer <<<"$ns"
    ip -n "$ns" -batch - <<END
link add vx0 address 02:00:00:00:00:0$me type vxlan id 1 local 10.0.$me.2 dstport 8472 nolearning
address add 10.244.$me.0/32 dev vx0
link set vx0 up
route add 10.244.$peer.0/24 via 10.244.$peer.0 dev vx0 onlink
neigh add 10.244.$peer.0 lladdr 02:00:00:00:00:0$peer dev vx0 nud permanent
END
    bridge -n "$ns" fdb add "02:00:00:00:00:0$peer" dev vx0 dst "10.0.$peer.2"
  done
  ip -n server link set vx0 address 02:00:00:00:00:99
  ip -n server neigh replace 10.244.1.0 lladdr 02:00:00:00:00:01 dev vx0 nud permanent
}
traffic() { ip netns exec client ping -q -c1 -W2 10.244.2.0 >/dev/null; }
