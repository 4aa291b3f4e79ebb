# Nothing is wrong. A client without an address gets a lease from the router at its first try.
FILTER='port 67 or port 68'
setup() { :; }
traffic() {
  local dir; dir=$(mktemp -d)
  ip -n client -4 address flush dev eth0
  # shellcheck disable=SC2016  # dhclient sets them for its hook
  printf '#!/bin/sh\n[ "$reason" != BOUND ] || { ip address add $new_ip_address/24 dev eth0; touch %s/bound; }\n' "$dir" > "$dir/hook"
  chmod +x "$dir/hook"; echo 'initial-interval 10;' > "$dir/conf"
  ip netns exec router timeout 40 dnsmasq -d -C /dev/null --port=0 --interface=left --dhcp-authoritative \
    --dhcp-range=10.0.1.50,10.0.1.99,1h --dhcp-leasefile="$dir/leases" & local server=$!
  sleep 3
  ip netns exec client timeout 30 dhclient -d -1 -cf "$dir/conf" -sf "$dir/hook" -lf "$dir/lease" -pf "$dir/pid" eth0 & local client=$!
  for _ in $(seq 40); do [ -e "$dir/bound" ] && break; sleep 0.5; done
  kill $client $server 2>/dev/null; wait $client $server; rm -r "$dir"
  ip -n client -4 address show dev eth0 | grep -q 'inet 10.0.1.'
}
