# Nothing is wrong. One request, with cold neighbour caches.
FILTER='tcp port 80'
setup() {
  export -f respond
  serve server tcp 80 TCP-LISTEN:80 EXEC:'bash -c respond'
}
respond() { sed -n '/^\r$/q'; printf 'HTTP/1.0 200 OK\r\n\r\nok'; }
traffic() { [ "$(ip netns exec client curl --disable --noproxy '*' -sm60 http://10.0.2.2/)" = ok ]; }
