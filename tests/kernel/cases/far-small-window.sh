# Cause:  the receiver, on another host, has fixed its buffer at 8 kB, and the round trip is 100 ms. Nothing is lost.
# Answer: the upload was limited by the receive window of 10.0.2.2 nearly all the time; the network is not at fault.
FILTER='tcp port 9000' OPTIONS='--filter-netns client'
setup() { cable; ip netns exec router tc qdisc add dev right root netem delay 100ms; }
traffic() {
  ip netns exec server timeout 40 socat -u "TCP-LISTEN:9000,reuseaddr${BUFFER-,rcvbuf=8192}" OPEN:/dev/null & local pid=$! start
  wait_until is_bound server tcp 9000; start=$SECONDS
  head -c 800000 /dev/zero | ip netns exec client timeout 35 socat -u - TCP:10.0.2.2:9000
  wait $pid; [ $((SECONDS - start)) -lt 6 ]
}
cure() { BUFFER=; }
