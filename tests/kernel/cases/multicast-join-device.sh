# The receiver joins the group without naming a device, so the kernel joins it on the default route's. The stream
# comes in on another.
FILTER='host 239.1.2.3'
ONE_HOST=no  # the stream takes a second link
setup() {
  ip -n client -batch - <<END
link add eth1 type veth peer name eth1 netns server
address add 10.0.9.1/24 dev eth1
link set eth1 up
route add 239.0.0.0/8 dev eth1
END
  ip -n server address add 10.0.9.2/24 dev eth1; ip -n server link set eth1 up
}
traffic() {
  exec 3< <(exec ip netns exec server timeout 30 python3 -Suc '
import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(("", 5004))
s.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton("239.1.2.3") + socket.inet_aton(sys.argv[1]))
print("up")
while True: print(s.recv(99).decode().strip())' "${JOIN:-0.0.0.0}")
  local pid=$! got; read -r <&3
  ip netns exec client bash -c 'for _ in 1 2 3 4 5; do echo ok > /dev/udp/239.1.2.3/5004; sleep 0.2; done'
  read -rt 2 got <&3
  kill $pid 2>/dev/null; wait $pid; [ "$got" = ok ]
}
cure() { JOIN=10.0.9.2; }
