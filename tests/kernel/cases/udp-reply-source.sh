# A UDP proxy listens on all addresses of a host that has two. It is asked at one, and the kernel gives its reply the
# other as source, which the client's connected socket does not take.
FILTER='port 53'
setup() {
  ip netns exec server dnsmasq -k -C /dev/null -R -h --pid-file= -u root --address=/shop.test/10.96.3.3 &
  wait_until is_bound server udp 53
}
traffic() {
  ip netns exec router timeout 30 socat -T2 "UDP4-RECVFROM:53,fork${BIND:+,bind=$BIND}" UDP4:10.0.2.2:53 &
  local proxy=$! got
  wait_until is_bound router udp 53
  got=$(ip netns exec client dig +short +time=2 +tries=2 @10.0.2.1 shop.test)
  kill $proxy; wait $proxy
  [ "$got" = 10.96.3.3 ]
}
cure() { BIND=10.0.2.1; }
