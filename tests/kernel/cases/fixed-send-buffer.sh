# Cause:  the sender sets SO_SNDBUF to 16 kB, which turns off the kernel's tuning. Over a way with a round trip of
#         60 ms it can send only one small buffer for each round trip. Nothing is dropped.
# Answer: the upload is limited by the client's send buffer, not by the network or the receiver; do not set SO_SNDBUF.
#         The netem only stands for the distance.
FILTER='tcp port 9000'
setup() {
  local place
  for place in client:eth0 router:right server:eth0 router:left; do
    ip netns exec "${place%:*}" tc qdisc add dev "${place#*:}" root netem delay 15ms limit 10000
  done
}
traffic() {
  exec 3< <(exec ip netns exec server timeout 55 python3 -Suc '
import socket
door = socket.create_server(("", 9000)); print("up")
peer, room = door.accept()[0], bytearray(1 << 20)
while peer.recv_into(room): pass
peer.close()')
  local pid=$! status; read -r <&3
  ip netns exec client timeout 45 python3 -Sc '
import socket, sys, time
s = socket.socket(); s.settimeout(20)
if int(sys.argv[1]): s.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, int(sys.argv[1]))
s.connect(("10.0.2.2", 9000)); start = time.monotonic()
for _ in range(128): s.sendall(bytes(16384))
s.shutdown(socket.SHUT_WR); s.recv(1)
took = time.monotonic() - start; print("took", took); sys.exit(took > 3.5)' "${SNDBUF:-16384}"
  status=$?; kill $pid 2>/dev/null; wait $pid; return $status
}
cure() { SNDBUF=0; }
