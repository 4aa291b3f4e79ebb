# A floating address has moved back from the standby to the server, which sent no gratuitous ARP. The router keeps
# its entries for long.
FILTER='host 10.0.2.100'
setup() {
  ip netns add standby
  ip -n router -batch - <<END
address flush dev right
link add lan type bridge
link set right master lan
link add port2 type veth peer name eth0 netns standby
link set port2 master lan up
address add 10.0.2.1/24 dev lan
link set lan up
END
  ip netns exec router sysctl -qw net.ipv4.neigh.lan.base_reachable_time_ms=3600000
  ip -n standby -batch - <<END
address add 10.0.2.3/24 dev eth0
address add 10.0.2.100/32 dev eth0
link set lo up
link set eth0 up
route add default via 10.0.2.1
END
  ip netns exec client ping -qc1 -w8 10.0.2.100
  ip -n standby address del 10.0.2.100/32 dev eth0
  ip -n server address add 10.0.2.100/32 dev eth0
  serve server tcp 80 TCP-LISTEN:80,reuseaddr,fork SYSTEM:'echo ok'
}
traffic() { fetch 10.0.2.100:80; }
cure() {
  ip netns exec server python3 -Sc '
import socket
s = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM); s.bind(("eth0", 0x806))
mac, vip = s.getsockname()[4], socket.inet_aton("10.0.2.100")
s.sendto(bytes.fromhex("0001 0800 06 04 0001") + mac + vip + bytes(6) + vip, ("eth0", 0x806, 0, 0, b"\xff" * 6))'
}
