# The provider's resolver has an address in 100.64.0.0/10, and the VPN's own chain drops that range on any
# other device. The query leaves; the reply is dropped.
FILTER='udp port 53'
setup() {
  ip -n server address add 100.64.7.53/32 dev eth0
  ip -n router route add 100.64.7.53 via 10.0.2.2
  ip netns exec client iptables-restore <<END
*filter
:vpn-input -
-A INPUT -j vpn-input
-A vpn-input ! -i vpn0 -s 100.64.0.0/10 -j DROP
COMMIT
END
  serve server udp 53 UDP-RECVFROM:53,bind=100.64.7.53,fork PIPE
}
traffic() { ask 100.64.7.53:53; }
