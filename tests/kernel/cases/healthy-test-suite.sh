# Nothing is wrong. A client waits for a port to open, checks health as load balancers do (a request, the reply, then a reset),
# and stops reading a download that it has seen enough of.
FILTER='tcp port 8000'
setup() { :; }
traffic() {
  ip netns exec server timeout 30 python3 -Sc '
import socket, time
time.sleep(3); door = socket.create_server(("", 8000))
for _ in range(5):
    with door.accept()[0] as peer:
        size = 3000000 if b"big" in peer.recv(999) else 2
        try: peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + b"x" * size); peer.recv(9)
        except OSError: pass' & local pid=$! status
  ip netns exec client timeout 25 python3 -Sc '
import socket, struct, time
def get(path):
    s = socket.create_connection(("10.0.2.2", 8000)); s.sendall(b"GET /" + path + b" HTTP/1.1\r\n\r\n"); assert s.recv(999); return s
while True:
    try: get(b"ready").close(); break
    except ConnectionRefusedError: time.sleep(0.5)
for _ in range(3):
    with get(b"health") as s: s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
get(b"big").close()'
  status=$?; wait $pid; return $status
}
