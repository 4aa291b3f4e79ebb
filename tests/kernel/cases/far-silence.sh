# A router beyond this host drops the connection without a word. The host runs containers, publishes the same port
# for one, and has a VPN of its own: none of that is at fault.
FILTER='tcp port 443' OPTIONS='--filter-netns client'
setup() {
  cable
  ip netns exec router iptables -A FORWARD -p tcp -j DROP
  ip netns add app
  ip -n client -batch - <<END
link add docker0 up type bridge
address add 172.17.0.1/16 dev docker0
link add veth1 up master docker0 type veth peer name eth0 netns app
link add wg0 type wireguard
END
  ip -n app -batch - <<END
address add 172.17.0.2/16 dev eth0
address add 10.0.2.2/32 dev lo
link set eth0 up
END
  ip netns exec client iptables-restore <<END
*nat
:DOCKER -
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT -d 10.96.0.1 -p tcp --dport 443 -j DNAT --to-destination 172.17.0.2:6443
-A DOCKER ! -i docker0 -p tcp --dport 443 -j DNAT --to-destination 172.17.0.2:443
-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
COMMIT
END
}
traffic() { fetch 10.0.2.2:443; }
