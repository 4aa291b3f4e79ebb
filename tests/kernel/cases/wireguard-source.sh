# The decrypted packet's source is not among the AllowedIPs that the receiver has for that peer.
FILTER='icmp'
setup() {
  local a b; a=$(wg genkey); b=$(wg genkey)
  ip -n client link add wg0 type wireguard; ip -n server link add wg0 type wireguard
  echo "$a" | ip netns exec client wg set wg0 private-key /dev/stdin listen-port 51820 \
    peer "$(wg pubkey <<< "$b")" endpoint 10.0.2.2:51820 allowed-ips 10.9.0.0/24
  echo "$b" | ip netns exec server wg set wg0 private-key /dev/stdin listen-port 51820 \
    peer "$(wg pubkey <<< "$a")" allowed-ips 10.9.0.7/32
  ip -n client address add 10.9.0.1/24 dev wg0; ip -n client link set wg0 up
  ip -n server address add 10.9.0.2/24 dev wg0; ip -n server link set wg0 up
}
traffic() { ip netns exec client ping -q -c2 -W2 10.9.0.2 >/dev/null; }
