# A published port's replies are dropped on the way back, while they still have the back end's port.
FILTER='tcp port 8080'
setup() {
  ip netns exec router iptables -t nat -A PREROUTING -p tcp --dport 8080 -j DNAT --to 10.0.2.2:80
  ip netns exec router iptables -A FORWARD -i right -j DROP
  serve server tcp 80 TCP-LISTEN:80 SYSTEM:'echo ok'
}
traffic() { fetch 10.0.1.1:8080; }
