# An IPsec gateway also masquerades. With its new source a packet no longer fits the policy, and goes to the
# provider (here: server) in the clear.
FILTER='host 10.50.0.1'
tunnel() {  # tunnel NODE LOCAL REMOTE LOCAL_NET REMOTE_NET
  local key=0x0102030405060708090a0b0c0d0e0f1011121314
  ip -n "$1" -batch - <<END
xfrm state add src 10.0.2.1 dst 10.0.3.2 proto esp spi 0x101 reqid 1 mode tunnel aead rfc4106(gcm(aes)) $key 128
xfrm state add src 10.0.3.2 dst 10.0.2.1 proto esp spi 0x102 reqid 1 mode tunnel aead rfc4106(gcm(aes)) $key 128
xfrm policy add src $4 dst $5 dir out tmpl src $2 dst $3 proto esp reqid 1 mode tunnel
xfrm policy add src $5 dst $4 dir in tmpl src $3 dst $2 proto esp reqid 1 mode tunnel
xfrm policy add src $5 dst $4 dir fwd tmpl src $3 dst $2 proto esp reqid 1 mode tunnel
END
}
setup() {
  ip netns add branch
  ip -n server -batch - <<END
route del default
link add far up type veth peer name eth0 netns branch
address add 10.0.3.1/24 dev far
END
  ip -n branch -batch - <<END
address add 10.0.3.2/24 dev eth0
address add 10.50.0.1/32 dev lo
link set lo up
link set eth0 up
route add default via 10.0.3.1
END
  ip netns exec server sysctl -qw net.ipv4.ip_forward=1
  ip -n router route add default via 10.0.2.2
  tunnel router 10.0.2.1 10.0.3.2 10.0.1.0/24 10.50.0.0/24
  tunnel branch 10.0.3.2 10.0.2.1 10.50.0.0/24 10.0.1.0/24
  ip netns exec router iptables -t nat -A POSTROUTING -s 10.0.1.0/24 -o right -j MASQUERADE
}
traffic() { ip netns exec client ping -q -c3 -W2 10.50.0.1 >/dev/null; }
cure() { ip netns exec router iptables -t nat -I POSTROUTING -m policy --dir out --pol ipsec -j ACCEPT; }
