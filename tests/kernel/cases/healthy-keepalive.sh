# Nothing is wrong. An idle connection sends keepalives.
FILTER='tcp port 5432'
setup() {
  serve server tcp 5432 TCP-LISTEN:5432 PIPE
}
has_sent_two_keepalives() { ip netns exec client nstat -asz TcpExtTCPKeepAlive | awk '$2 + 0 >= 2 { ok = 1 } END { exit !ok }'; }
traffic() {
  local got
  got=$({ echo ok; wait_until has_sent_two_keepalives; } |
    ip netns exec client socat -t30 - TCP:10.0.2.2:5432,keepalive,keepidle=1,keepintvl=1)
  [ "$got" = ok ] && has_sent_two_keepalives
}
