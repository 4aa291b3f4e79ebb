# A container was made anew and got another address. The old port forward was left behind, and comes first.
FILTER='tcp port 8080'
setup() {
  ip -n router -batch - <<END
address flush dev right
link add podman0 up type bridge
link set right master podman0
address add 10.0.2.1/24 dev podman0
END
  ip netns exec router nft 'table inet containers {
    chain ports { tcp dport 8080 dnat ip to 10.0.2.7:80; tcp dport 8080 dnat ip to 10.0.2.2:80; }
    chain pre { type nat hook prerouting priority dstnat; fib daddr type local jump ports; }; }'
  serve server tcp 80 TCP-LISTEN:80,reuseaddr,fork SYSTEM:'echo ok'
}
traffic() { [ "$(ip netns exec client socat -T2 -u TCP:10.0.1.1:8080,connect-timeout=5 -)" = ok ]; }
cure() { ip netns exec router nft 'flush chain inet containers ports; add rule inet containers ports tcp dport 8080 dnat ip to 10.0.2.2:80'; }
