# nginx asks an application, which asks redis, over pools that were warm before the trace. One request makes redis
# sleep for 4 s, and nginx gives up after 2. Other requests are in flight, which the application answers by itself.
FILTER='tcp'
setup() {
  ln -sf "$(command -v redis-check-rdb)" /run/redis-server  # one program has both names
  ip netns exec server /run/redis-server --bind 127.0.0.1 --save '' --loglevel warning --enable-debug-command yes &
  wait_until is_bound server tcp 6379
  ip netns exec server python3 -Sc '
import socket, threading
redis, lock = socket.create_connection(("127.0.0.1", 6379)), threading.Lock()
def serve(peer):
    while request := peer.recv(999):
        if b"/static" not in request:
            with lock:
                redis.sendall(b"DEBUG SLEEP %s\r\n" % (b"4" if b"/slow" in request else b"0")); redis.recv(99)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
door = socket.create_server(("", 8000))
while True: threading.Thread(target=serve, args=door.accept()[:1]).start()' 2>/dev/null &
  wait_until is_bound server tcp 8000
  cat > /run/nginx.conf <<END
daemon off; master_process off; user root; pid /run/nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path /run; proxy_temp_path /run; fastcgi_temp_path /run; uwsgi_temp_path /run; scgi_temp_path /run;
  upstream app { server 10.0.2.2:8000 max_fails=0; keepalive 4; }
  server {
    listen 80;
    location / {
      proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_read_timeout 2s; proxy_next_upstream off;
    }
  }
}
END
  ip netns exec router nginx -e /dev/null -c /run/nginx.conf &
  wait_until is_bound router tcp 80
  ip netns exec client curl -sf --parallel --parallel-immediate 'http://10.0.1.1/warm[1-3]'
}
traffic() {
  ip netns exec client curl -sf --rate 5/s 'http://10.0.1.1/static[1-25]' & local others=$! status
  ip netns exec client curl -sf 'http://10.0.1.1/quick[1-8]' "http://10.0.1.1/${LAST:-slow}"
  status=$?; wait $others; return $status
}
cure() { LAST=quick; }
