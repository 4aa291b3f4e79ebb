# A router beyond this host rejects the connection with an ICMP error, which the port filter does not match.
FILTER='tcp port 7005' OPTIONS='--filter-netns client'
setup() {
  cable
  ip netns exec router iptables -A FORWARD -p tcp -j REJECT --reject-with icmp-admin-prohibited
  serve server tcp 7005 TCP-LISTEN:7005,reuseaddr,fork SYSTEM:'echo ok'
}
traffic() { fetch 10.0.2.2:7005; }
cure() { ip netns exec router iptables -F FORWARD; }
