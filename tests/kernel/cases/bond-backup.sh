# The frame arrives on the backup port of an active-backup bond.
FILTER='icmp'
setup() {
  ip -n router -batch - <<END
address flush dev left
link set left down
link add bond0 address 02:00:00:00:00:b0 type bond mode active-backup
link add spare type veth peer name spare-peer
link set spare-peer up
link set spare master bond0
link set left master bond0
address add 10.0.1.1/24 dev bond0
link set bond0 up
END
  ip -n client neigh add 10.0.1.1 lladdr 02:00:00:00:00:b0 dev eth0
}
traffic() { ip netns exec client ping -q -c1 -W2 10.0.1.1 >/dev/null; }
