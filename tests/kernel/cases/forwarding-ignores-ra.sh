# The client has its IPv6 default route from router advertisements. A container engine turns on forwarding, so the
# kernel removes that route and, with accept_ra=1, ignores further advertisements.
FILTER='ip6'
advertise() {
  ip netns exec router python3 -Sc '
import socket
s = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
s.sendto(bytes.fromhex("8600 0000 4000 0708") + bytes(8), ("ff02::1", 0, 0, socket.if_nametoindex("left")))'
}
has_default_route() { ip -n client -6 route show default | grep -q .; }
setup() {
  with_ipv6
  ip -n client -6 route del default
  wait_until has_no_tentative_address router
  advertise
  wait_until has_default_route
  ip netns exec client sysctl -qw net.ipv6.conf.all.forwarding=1
  serve server tcp6 80 TCP6-LISTEN:80,reuseaddr,fork SYSTEM:'echo ok'
}
traffic() { advertise; fetch '[fd00:2::2]:80'; }
cure() { ip netns exec client sysctl -qw net.ipv6.conf.eth0.accept_ra=2; }
