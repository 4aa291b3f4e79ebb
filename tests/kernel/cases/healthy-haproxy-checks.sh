# Nothing is wrong. An idle haproxy checks a web server and redis, and ends each check as it likes.
FILTER='tcp port 80 or tcp port 6379'
setup() {
  ln -sf "$(command -v redis-check-rdb)" /run/redis-server  # one program has both names
  ip netns exec server /run/redis-server --bind 10.0.2.2 --protected-mode no --save '' --loglevel warning &
  ip netns exec server python3 -Sm http.server 80 --directory /var/empty --protocol HTTP/1.1 &
  wait_until is_bound server tcp 6379
  wait_until is_bound server tcp 80
  cat > /run/haproxy.cfg <<END
defaults
  timeout connect 20s
  timeout client 20s
  timeout server 20s
  timeout check 20s
  default-server check inter 500ms
listen web
  bind 127.0.0.1:8080
  mode http
  option httpchk GET /
  http-check expect status 200,404
  server web 10.0.2.2:80
listen cache
  bind 127.0.0.1:8379
  option tcp-check
  tcp-check send PING\r\n
  tcp-check expect string +PONG
  tcp-check send QUIT\r\n
  server by-script 10.0.2.2:6379
listen plain
  bind 127.0.0.1:8479
  option redis-check
  server built-in 10.0.2.2:6379
listen port
  bind 127.0.0.1:8579
  server only-connects 10.0.2.2:6379
END
}
has_checked() { ip netns exec client nstat -asz TcpActiveOpens | awk '$2 + 0 >= 20 { ok = 1 } END { exit !ok }'; }
traffic() {
  ip netns exec client timeout 90 haproxy -db -f /run/haproxy.cfg & local proxy=$! status
  wait_until has_checked; status=$?
  kill -USR1 "$(pgrep -P $proxy)"; wait $proxy; return $status
}
