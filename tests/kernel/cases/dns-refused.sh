# The resolver has no upstream server. Every packet arrives.
FILTER='udp port 53'
setup() {
  ip netns exec server dnsmasq -k --no-resolv --no-hosts --pid-file= -u root &
  wait_until is_bound server udp 53
}
traffic() { ip netns exec client dig +tries=2 +time=5 @10.0.2.2 app.test | grep -q NOERROR; }
