# A network policy marks what it allows, which is only the database's port. A later rule drops what has no mark.
FILTER='icmp'
setup() {
  ip netns exec router iptables-restore <<END
*filter
:cni-forward -
:cni-to-pods -
:pod-in-right -
:pol-in-Xk3v9 -
-A FORWARD -j cni-forward
-A cni-forward -j MARK --set-xmark 0x0/0x30000
-A cni-forward -o right -j cni-to-pods
-A cni-to-pods -o right -g pod-in-right
-A pod-in-right -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A pod-in-right -m conntrack --ctstate INVALID -j DROP
-A pod-in-right -j MARK --set-xmark 0x0/0x30000
-A pod-in-right -m mark --mark 0x0/0x20000 -j pol-in-Xk3v9
-A pod-in-right -m comment --comment "a policy allowed it" -m mark --mark 0x10000/0x10000 -j RETURN
-A pod-in-right -m comment --comment "end of tier" -m mark --mark 0x0/0x20000 -j DROP
-A pol-in-Xk3v9 -p tcp --dport 5432 -m comment --comment "policy shop/db-only" -j MARK --set-xmark 0x10000/0x10000
-A pol-in-Xk3v9 -m mark --mark 0x10000/0x10000 -j RETURN
COMMIT
END
}
traffic() { ip netns exec client ping -q -c2 -W2 10.0.2.2 >/dev/null; }
cure() { ip netns exec router iptables -I pol-in-Xk3v9 -p icmp -j MARK --set-xmark 0x10000/0x10000; }
