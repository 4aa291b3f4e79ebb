# A port is forwarded to a server on the client's own LAN. The server answers the client directly, so the
# reply is never translated back, and the client resets it.
FILTER='tcp port 80'
setup() {
  ip -n router -batch - <<END
address flush dev left
address flush dev right
link add br0 type bridge
link set left master br0
link set right master br0
address add 10.0.1.1/24 dev br0
address add 198.51.100.1/32 dev lo
link set br0 up
END
  ip netns exec router sysctl -qew net.bridge.bridge-nf-call-iptables=0 net.ipv4.conf.{all,br0}.send_redirects=0
  ip -n server -batch - <<END
address flush dev eth0
address add 10.0.1.3/24 dev eth0
route add default via 10.0.1.1
END
  ip netns exec router iptables -t nat -A PREROUTING -d 198.51.100.1 -p tcp --dport 80 -j DNAT --to-destination 10.0.1.3
  serve server tcp 80 TCP-LISTEN:80 SYSTEM:'echo ok'
}
traffic() { fetch 198.51.100.1:80; }
