# The pod's gateway is a made-up address that the host answers for by proxy ARP. The kernel does so only for
# addresses that it has a route to, and this host has no default route.
FILTER='icmp'
setup() {
  ip -n client route add 192.0.2.1 dev eth0 scope link
  ip -n client route replace default via 192.0.2.1 dev eth0
  ip netns exec router sysctl -qw net.ipv4.conf.left.proxy_arp=1 net.ipv4.neigh.left.proxy_delay=0
}
traffic() { ip netns exec client ping -q -c1 -W4 10.0.2.2 >/dev/null; }
