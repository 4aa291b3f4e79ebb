# Cause:  a link beyond this host loses one packet in twelve, on the way out only. The upload completes, slowly.
# Answer: about 8% of what client sent to 10.0.2.2 was lost after it had left eth0, and had to be sent again.
FILTER='tcp port 9000' OPTIONS='--filter-netns client'
setup() { cable; ip netns exec router iptables -A FORWARD -i left -m length --length 1000: -m statistic --mode nth --every 12 --packet 11 -j DROP; }
# shellcheck disable=SC2016
resent() { ip netns exec client awk '/^Tcp: [0-9]/ { print $13 }' /proc/net/snmp; }
traffic() {
  ip netns exec server timeout 40 socat -u TCP-LISTEN:9000,reuseaddr OPEN:/dev/null &
  local pid=$! before
  before=$(resent)
  wait_until is_bound server tcp 9000
  head -c 400000 /dev/zero | ip netns exec client timeout 35 socat -u - TCP:10.0.2.2:9000
  wait $pid; [ $(($(resent) - before)) -lt 10 ]
}
cure() { ip netns exec router iptables -F FORWARD; }
