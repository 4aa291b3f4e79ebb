# The resolver answers A queries and never AAAA queries, so each getaddrinfo() waits for its timeout.
FILTER='port 53'
setup() { with_ipv6; }
traffic() {
  exec 3< <(exec ip netns exec server timeout 40 python3 -Suc '
import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(("", 53)); print("up")
while True:
    query, asker = s.recvfrom(512)
    if query[-4:-2] == b"\0\1":
        record = bytes.fromhex("c00c 0001 0001 0000003c 0004 0a000202")
        s.sendto(query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + query[12:] + record, asker)
    elif sys.argv[1] == "empty":
        s.sendto(query[:2] + bytes.fromhex("8180 0001 0000 0000 0000") + query[12:], asker)' "${AAAA:-ignore}")
  local server=$! conf start got took
  read -r <&3
  conf=$(mktemp)
  printf 'nameserver 10.0.2.2\noptions timeout:5 attempts:1\n' > "$conf"
  start=$SECONDS
  got=$(ip netns exec client sh -c "mount --bind $conf /etc/resolv.conf && timeout 25 getent ahosts shop.example.")
  took=$((SECONDS - start))
  rm "$conf"; kill $server; wait $server
  [[ $got = 10.0.2.2* ]] && [ $took -lt 5 ]
}
cure() { AAAA=empty; }
