# Conntrack takes a segment outside the window for INVALID, so masquerading is not undone. The node gets a
# segment for a connection that it does not have, and its reset kills the real one.
FILTER='tcp port 80'
setup() {
  ip netns exec router nft 'table ip nat { chain post { type nat hook postrouting priority srcnat; oifname right masquerade; }; }'
}
traffic() {
  timeout 90 /usr/bin/python3 -S - <<'END'
import ctypes, os, select, socket, struct, sys
def enter(name):
    ctypes.CDLL(None).setns(os.open('/run/netns/' + name, os.O_RDONLY), 0)
enter('server')
raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP); raw.settimeout(30)
listener = socket.create_server(('10.0.2.2', 80))
enter('client')
client = socket.create_connection(('10.0.2.2', 80), 30)
server, (peer, port) = listener.accept()
raw.recv(200)                                              # the SYN
seq, ack = struct.unpack('!II', raw.recv(200)[24:32])      # the handshake's ACK
enter('server'); raw.close()
raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
stray = struct.pack('!HHIIBBHHH', 80, port, (ack + 50_000_000) % 2**32, seq, 0x50, 0x18, 500, 0, 0) + b'late'
words = socket.inet_aton('10.0.2.2') + socket.inet_aton(peer) + struct.pack('!HH', 6, len(stray)) + stray
check = -sum(struct.unpack('!%dH' % (len(words) // 2), words)) % 0xffff
raw.sendto(stray[:16] + struct.pack('!H', check) + stray[18:], (peer, 0)); raw.close()
select.select([server], [], [], 10)                        # until the reset
try:
    server.send(b'ok'); sys.exit(client.recv(2) != b'ok')
except OSError as error:
    sys.exit(str(error))
END
}
