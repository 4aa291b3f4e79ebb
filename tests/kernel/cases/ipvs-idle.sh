# A connection to a service is idle for longer than IPVS's TCP timeout. IPVS forgets it, so the next segment goes to
# the node's own TCP, which resets it.
FILTER='tcp port 5432'
# ipvs SECONDS: the service with one masqueraded back end, and the TCP timeout, as ipvsadm would set them
ipvs() {
  ip netns exec router python3 -ISc '
import contextlib, socket as s, struct, sys
control = s.socket(s.AF_INET, s.SOCK_RAW, s.IPPROTO_RAW)
service = struct.pack("H2x4sH2xI16sIII", 6, s.inet_aton("10.96.0.20"), s.htons(5432), 0, b"rr", 0, 0, 0xFFFFFFFF)
with contextlib.suppress(FileExistsError):
    control.setsockopt(0, 1154, service)
    control.setsockopt(0, 1159, service + struct.pack("4sH2xIiII", s.inet_aton("10.0.2.2"), s.htons(5432), 0, 1, 0, 0))
control.setsockopt(0, 1162, struct.pack("iii", int(sys.argv[1]), 0, 0))' "$1"
}
setup() {
  modprobe -a ip_vs_rr nf_conntrack
  ip -n router link add kube-ipvs0 type dummy
  ip -n router address add 10.96.0.20/32 dev kube-ipvs0
  ip netns exec router sysctl -qw net.ipv4.vs.conntrack=1
  ip netns exec router iptables -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
  ipvs 3
  serve server tcp 5432 TCP-LISTEN:5432,reuseaddr,fork PIPE
}
traffic() { pause_between_requests TCP:10.96.0.20:5432 6; }
cure() { ipvs 900; }
