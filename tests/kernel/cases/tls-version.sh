# The server takes only TLS 1.3, and the client offers at most 1.2.
FILTER='tcp port 443'
setup() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=app.test \
    -keyout /run/tls.pem -out /run/tls.pem 2>/dev/null
  ip netns exec server openssl s_server -4 -accept 443 -cert /run/tls.pem -tls1_3 -www -quiet &
  wait_until is_bound server tcp 443
}
traffic() { ip netns exec client curl -skf -m 30 --tls-max "${NEWEST:-1.2}" -o /dev/null https://10.0.2.2/; }
cure() { NEWEST=1.3; }
