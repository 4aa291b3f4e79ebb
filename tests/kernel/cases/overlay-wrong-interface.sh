# Every node has the same address on its first, NATed device, and the overlay chose that one. Each node so has its
# own address as the other's remote.
FILTER='host 10.244.2.5'
overlay() {  # overlay NODE NUMBER OTHER DEVICE LOCAL REMOTE
  ip -n "$1" -batch - <<END
link add flannel.1 address 02:00:00:00:00:0$2 up type vxlan id 1 dev $4 local $5 dstport 8472 nolearning
address add 10.244.$2.0/32 dev flannel.1
neighbour add 10.244.$3.0 lladdr 02:00:00:00:00:0$3 dev flannel.1
route add 10.244.$3.0/24 via 10.244.$3.0 dev flannel.1 onlink
END
  bridge -n "$1" fdb add "02:00:00:00:00:0$3" dev flannel.1 dst "$6"
}
setup() {
  local node
  for node in client server; do
    ip -n $node link add nat0 up type dummy; ip -n $node address add 192.168.121.15/24 dev nat0
  done
  ip -n server address add 10.244.2.5/32 dev lo
  overlay client 1 2 nat0 192.168.121.15 192.168.121.15
  overlay server 2 1 nat0 192.168.121.15 192.168.121.15
}
traffic() { ip netns exec client ping -q -c3 -W2 10.244.2.5 >/dev/null; }
cure() {
  ip -n client link del flannel.1; ip -n server link del flannel.1
  overlay client 1 2 eth0 10.0.1.2 10.0.2.2
  overlay server 2 1 eth0 10.0.2.2 10.0.1.2
}
