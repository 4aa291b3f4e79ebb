# A rule of iptables-legacy, in a chain of the user's.
FILTER='udp port 9000'
setup() {
  ip netns exec router iptables-legacy-restore <<END
*filter
:GUARD -
-A FORWARD -j GUARD
-A GUARD -p udp --dport 8999 -j DROP
-A GUARD -p udp --dport 9000 -j DROP
COMMIT
END
  serve server udp 9000 UDP-RECVFROM:9000,fork PIPE
}
traffic() { ask 10.0.2.2:9000; }
