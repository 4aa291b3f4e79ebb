# A container host has lost its masquerade rule, so the outside sends its replies to its own default gateway.
FILTER='icmp'
setup() {
  ip -n router -batch - <<END
address flush dev left
link add docker0 type bridge
link set left master docker0
address add 10.0.1.1/24 dev docker0
link set docker0 up
END
  ip -n server -batch - <<END
link add wan up type dummy
address add 192.0.2.2/24 dev wan
route replace default via 192.0.2.1
END
  ip netns exec router iptables-restore <<END
*filter
:FORWARD DROP
-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -i docker0 -j ACCEPT
COMMIT
*nat
:DOCKER -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
COMMIT
END
}
traffic() { ip netns exec client ping -q -c3 -W2 10.0.2.2 >/dev/null; }
cure() { ip netns exec router iptables -t nat -A POSTROUTING -s 10.0.1.0/24 ! -o docker0 -j MASQUERADE; }
