# Two masqueraded flows get the same address and port, and the second entry cannot be inserted. A range of one
# port makes the clash certain.
FILTER='tcp port 80'
setup() {
  ip netns exec router iptables -t nat -A POSTROUTING -o right -p tcp -j MASQUERADE --to-ports 50000
  serve server tcp 80 TCP-LISTEN:80,fork SYSTEM:'echo ok; cat'
}
traffic() {
  local first greeting status=0
  exec {first}< <(exec ip netns exec client socat -u TCP:10.0.2.2:80 -)
  read -r -t 60 -u "$first" greeting
  echo "the first connection got: $greeting"
  fetch 10.0.2.2:80 || status=$?
  kill $!
  return $status
}
