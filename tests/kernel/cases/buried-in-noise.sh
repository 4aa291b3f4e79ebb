# One firewall rule, and then containers start, whose IPv6 housekeeping is discarded as it always is.
FILTER=''
setup() { ip netns exec router iptables -A FORWARD -p tcp -j DROP; }
traffic() {
  local status=0 n
  fetch 10.0.2.2:80 || status=$?
  for n in 1 2 3 4; do start_container $n; done
  until_containers_are_up
  return $status
}
