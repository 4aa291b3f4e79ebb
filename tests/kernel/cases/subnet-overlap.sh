# A container network on the server got 172.18.0.0/16, which holds the office network that the client is on.
FILTER='tcp port 22'
setup() {
  ip netns add app
  ip -n router address add 172.18.5.1/24 dev left
  ip -n client -batch - <<END
address flush dev eth0
address add 172.18.5.20/24 dev eth0
route replace default via 172.18.5.1
END
  ip -n server -batch - <<END
link add br-apps up type bridge
address add 172.18.0.1/16 dev br-apps
link add veth1 up master br-apps type veth peer name eth0 netns app
END
  ip -n app -batch - <<END
address add 172.18.0.2/16 dev eth0
link set eth0 up
END
  serve server tcp 22 TCP-LISTEN:22,reuseaddr,fork SYSTEM:'echo ok'
}
traffic() { [ "$(ip netns exec client socat -T2 -u TCP:10.0.2.2:22,connect-timeout=5 -)" = ok ]; }
cure() { ip -n server address del 172.18.0.1/16 dev br-apps; ip -n server address add 192.168.240.1/24 dev br-apps; }
