# An OpenFlow rule drops the traffic. The first packet goes up to ovs-vswitchd and never returns; the next
# meet the datapath flow that it installed.
FILTER='icmp'
setup() {
  modprobe openvswitch
  mkdir -p /run/openvswitch
  ovsdb-tool create /run/openvswitch/conf.db /usr/share/openvswitch/vswitch.ovsschema
  ovsdb-server /run/openvswitch/conf.db --remote=punix:/run/openvswitch/db.sock &
  ovs-vsctl --retry --timeout 60 --no-wait init
  ip netns exec router ovs-vswitchd --pidfile &
  ip -n router address flush dev left
  ip -n router address flush dev right
  ip -n server address add 10.0.1.3/24 dev eth0
  ovs-vsctl --timeout 60 add-br br0 -- add-port br0 left -- add-port br0 right
  ovs-ofctl add-flow br0 'priority=100,icmp,nw_dst=10.0.1.3,actions=drop'
}
traffic() { ip netns exec client ping -q -c2 -W2 10.0.1.3 >/dev/null; }
cleanup() { rm -r /run/openvswitch; }
