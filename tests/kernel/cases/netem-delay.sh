# A qdisc holds every packet for 300 ms. Nothing is dropped.
FILTER='icmp'
setup() {
  ip netns exec client ping -q -c1 -W5 10.0.2.2 >/dev/null
  tc -n router qdisc add dev right root netem delay 300ms
}
traffic() { ip netns exec client ping -q -c3 -i0.5 -W3 10.0.2.2 | awk -F/ '/^rtt/ { fast = $5 < 250 } END { exit !fast }'; }
