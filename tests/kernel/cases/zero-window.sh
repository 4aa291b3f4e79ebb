# The server accepts the connection and never reads.
FILTER='tcp port 7010'
setup() { serve server tcp 7010 -U TCP-LISTEN:7010,rcvbuf=4096 EXEC:'sleep 60'; }
traffic() { ip netns exec client timeout 4 socat -u /dev/zero TCP:10.0.2.2:7010,sndbuf=8192; }
