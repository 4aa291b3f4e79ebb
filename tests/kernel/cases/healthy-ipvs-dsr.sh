# Nothing is wrong. IPVS hands requests to a back end inside IPIP, and the back end answers the client directly, as it is meant to.
FILTER='tcp port 80'
setup() {
  modprobe -a ip_vs_rr ipip
  ip netns add balancer
  ip -n router -batch - <<END
link add third up type veth peer name eth0 netns balancer
address add 10.0.3.1/24 dev third
route add 198.51.100.10/32 via 10.0.3.2
END
  ip -n balancer -batch - <<END
address add 10.0.3.2/24 dev eth0
address add 198.51.100.10/32 dev lo
link set lo up
link set eth0 up
route add default via 10.0.3.1
END
  ip -n server address add 198.51.100.10/32 dev tunl0; ip -n server link set tunl0 up
  # The service and its tunnelled back end, as ipvsadm would add them
  ip netns exec balancer python3 -ISc '
import socket as s, struct
control = s.socket(s.AF_INET, s.SOCK_RAW, s.IPPROTO_RAW)
service = struct.pack("H2x4sH2xI16sIII", 6, s.inet_aton("198.51.100.10"), s.htons(80), 0, b"rr", 0, 0, 0xFFFFFFFF)
control.setsockopt(0, 1154, service)
control.setsockopt(0, 1159, service + struct.pack("4sH2xIiII", s.inet_aton("10.0.2.2"), s.htons(80), 2, 1, 0, 0))'
}
traffic() {
  ip netns exec server timeout 12 socat TCP-LISTEN:80,reuseaddr,fork PIPE & local pid=$! got=
  sleep 1
  for _ in 1 2; do got+=$(head -c 1000 /dev/zero | ip netns exec client timeout 5 socat -t3 - TCP:198.51.100.10:80 | wc -c); done
  kill $pid 2>/dev/null; wait $pid; [ "$got" = 10001000 ]
}
