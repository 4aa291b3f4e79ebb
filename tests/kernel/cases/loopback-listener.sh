# The application listens on 127.0.0.1 only.
FILTER='tcp port 80'
setup() {
  serve server tcp 80 TCP4-LISTEN:80,bind=127.0.0.1 SYSTEM:'echo ok'
}
traffic() { fetch 10.0.2.2:80; }
