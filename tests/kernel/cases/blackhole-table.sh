# A rule sends the client's packets to table 100, whose default route is a blackhole.
FILTER='icmp'
setup() { ip -n router rule add priority 500 from 10.0.1.2 table 100; ip -n router route add blackhole default table 100; }
traffic() { ip netns exec client ping -q -c1 -W2 10.0.2.2 >/dev/null; }
