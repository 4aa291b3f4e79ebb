# The way has an MTU of 1300, and the router's firewall drops the ICMP errors that would say so.
FILTER='tcp port 80'
setup() {
  ip -n router route replace 10.0.1.0/24 dev left mtu lock 1300
  ip netns exec router iptables -A OUTPUT -p icmp -j DROP
  serve server tcp 80 -U TCP-LISTEN:80 /dev/zero,readbytes=20000
}
traffic() { [ "$(ip netns exec client socat -T3 -u TCP:10.0.2.2:80 - | wc -c)" = 20000 ]; }
