# A packet for 127.0.0.0/8 (here after DNAT) is not routed when it comes in on another device than lo.
FILTER='udp port 9000'
setup() {
  ip netns exec server iptables -t nat -A PREROUTING -p udp --dport 9000 -j DNAT --to-destination 127.0.0.1
  serve server udp 9000 UDP-RECVFROM:9000,bind=127.0.0.1,fork PIPE
}
traffic() { ask 10.0.2.2:9000; }
