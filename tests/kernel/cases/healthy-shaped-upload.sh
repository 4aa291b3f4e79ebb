# Nothing is wrong. An upload runs at the rate that the router's shaper (htb with fq_codel) is meant to allow.
FILTER='tcp port 9000'
setup() {
  ip netns exec router tc -batch - <<END
qdisc add dev right root handle 1: htb default 1
class add dev right parent 1: classid 1:1 htb rate 4mbit
qdisc add dev right parent 1:1 fq_codel
END
}
traffic() {
  exec 3< <(exec ip netns exec server timeout 55 python3 -Suc '
import socket
door = socket.create_server(("", 9000)); print("up")
peer, total = door.accept()[0], 0
while part := peer.recv(1 << 16): total += len(part)
peer.close(); print(total)')
  local pid=$! got; read -r <&3
  ip netns exec client timeout 45 python3 -Sc '
import socket, time
s = socket.create_connection(("10.0.2.2", 9000)); start = time.monotonic()
s.sendall(bytes(1_500_000)); s.shutdown(socket.SHUT_WR); s.recv(1); print("took", time.monotonic() - start)'
  read -r got <&3; wait $pid; [ "$got" = 1500000 ]
}
