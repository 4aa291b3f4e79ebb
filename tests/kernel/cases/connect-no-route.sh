# The client has no route, so connect() fails before there is a packet.
FILTER='tcp port 80'
setup() { ip -n client route del default; }
traffic() { fetch 10.0.2.2:80; }
