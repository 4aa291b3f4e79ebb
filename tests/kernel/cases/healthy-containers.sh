# Nothing is wrong. Devices join a bridge and come up, while a ping crosses the router.
FILTER=''
setup() { ip -n router link add br0 type bridge; ip -n router link set br0 up; }
traffic() {
  local n
  for n in 1 2 3; do start_container $n master br0; done
  ip netns exec client ping -q -c3 -W30 10.0.2.2 > /dev/null && until_containers_are_up
}
