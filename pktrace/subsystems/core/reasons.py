"""A sentence for each of the kernel's drop reasons, for where a cause stands for several or there is none."""

_TABLE = """
NO_SOCKET No socket takes its addresses and ports.
SOCKET_CLOSE Its socket was closed.
SOCKET_FILTER A filter on the socket or its cgroup refused it.
SOCKET_RCVBUFF The socket's receive buffer is full.
SOCKET_BACKLOG The socket was locked by its process, and the backlog that waits for the lock is full.
PROTO_MEM The protocol's sockets together have reached their memory limit.
PACKET_SOCK_ERROR A packet socket, such as a capture's, had no room or no memory for it.
SECURITY_HOOK A security module, such as SELinux or AppArmor, refused it.
BPF_CGROUP_EGRESS An egress program of the sender's cgroup refused it.
NETFILTER_DROP A netfilter hook dropped it.
XFRM_POLICY It failed the check against the IPsec policies.
PSP_INPUT It lacks the PSP encryption that its socket demands, or has another association's.
PSP_OUTPUT Its socket demands PSP encryption, and it was about to leave through a device
    without that association.
PKT_TOO_SMALL It is shorter than its headers say or need.
PKT_TOO_BIG It is longer than the MTU, and may not be fragmented.
HDR_TRUNC It ends in the middle of a header.
DEV_HDR The header that its driver puts in front, such as virtio's, is invalid.
INVALID_PROTO It breaks its protocol's rules, as an ICMP timestamp request to a broadcast address does.
UNHANDLED_PROTO Nothing here handles its Ethernet type or its type of message.
IP_NOPROTO Nothing here handles its IP protocol number.
IP_CSUM The checksum of its IP header is wrong.
TCP_CSUM Its TCP checksum is wrong.
UDP_CSUM Its UDP checksum is wrong.
ICMP_CSUM Its ICMP checksum is wrong.
SKB_CSUM Its checksum could not be computed before sending.
SKB_GSO_SEG It could not be cut into segments.
SKB_BAD_GSO It asks to be cut into segments, but its headers do not fit that request.
SKB_UCOPY_FAULT Its data could not be copied from the sender's memory.
SKB_RX_HEADROOM So many headers were taken off it that their offsets no longer fit, as in nested tunnels.
NOMEM The kernel could not allocate memory for it.
PFMEMALLOC It was received into emergency memory, which only sockets that help to free memory may use.
QUEUE_PURGE The queue that held it was emptied.
OTHERHOST Its Ethernet destination is another host's.
UNICAST_IN_L2_MULTICAST It has a unicast IP destination in a multicast or broadcast frame, and
    drop_unicast_in_l2_multicast is on.
IP_INHDR Its IP header's version, length, options or TTL are invalid.
IP_RPFILTER The route back to its source leaves through another device.
IP_OUTNOROUTES The route lookup for sending it failed.
IP_INNOROUTES No route leads to its destination.
IP_INADDRERRORS Its destination cannot be reached through this host, or one of its addresses
    is not allowed here.
IP_LOCAL_SOURCE Its source is one of this host's own addresses.
IP_INVALID_SOURCE Its source is a multicast, broadcast or zero address.
IP_INVALID_DEST Its destination is an address that nothing may be sent to, such as 0.0.0.0.
IP_LOCALNET It has an address in 127.0.0.0/8, and route_localnet is off.
IP_TUNNEL_ECN Its outer header is marked as congested, and the packet inside does not support ECN.
IPV6DISABLED IPv6 is disabled on the device.
IPV6_BAD_EXTHDR One of its IPv6 extension headers is invalid.
IPV6_TOO_MANY_EXTHDRS It has more IPv6 extension headers than the kernel accepts.
IPV6_NDISC_FRAG It is a fragmented neighbour discovery message, and suppress_frag_ndisc is on.
IPV6_NDISC_HOP_LIMIT It is a neighbour discovery message whose hop limit is not 255, as after routing.
IPV6_NDISC_BAD_CODE It is a neighbour discovery message whose ICMPv6 code is not 0.
IPV6_NDISC_BAD_OPTIONS It is a neighbour discovery message with an invalid option.
IPV6_NDISC_NS_OTHERHOST It is a neighbour solicitation for an address that this device does not have.
DUP_FRAG This fragment had arrived before.
FRAG_REASM_TIMEOUT The rest of its datagram did not arrive in time.
FRAG_TOO_FAR More fragments from its source than ipfrag_max_dist came between those of its datagram.
NEIGH_CREATEFAIL No neighbour entry could be made for its next hop.
NEIGH_FAILED The next hop's link address could not be resolved.
NEIGH_QUEUEFULL Too many packets were waiting for the next hop's link address.
NEIGH_DEAD The next hop's neighbour entry was removed while it waited.
NEIGH_HH_FILLFAIL The device could not build a link header for it.
ARP_PVLAN_DISABLE It is an ARP request for a host on the device that it came from, and proxy_arp_pvlan is off.
TCP_AUTH_HDR Its TCP-MD5 or TCP-AO option is repeated or malformed.
TCP_MD5NOTFOUND It has no TCP-MD5 signature, and the socket expects one.
TCP_MD5UNEXPECTED It has a TCP-MD5 signature, and the socket has no key for its source.
TCP_MD5FAILURE Its TCP-MD5 signature does not fit the socket's key.
TCP_AONOTFOUND It has no TCP-AO signature, and the socket expects one.
TCP_AOUNEXPECTED It has a TCP-AO signature, and the socket expects none.
TCP_AOKEYNOTFOUND Its TCP-AO key ID is unknown to the socket.
TCP_AOFAILURE Its TCP-AO signature does not fit the socket's key.
TCP_FLAGS Its TCP flags are not valid in the connection's state.
TCP_ABORT_ON_DATA It brought data after the socket was closed, which aborts the connection.
TCP_ZEROWINDOW It brought data while the receive window was zero.
TCP_OLD_DATA All its data had been received before.
TCP_OVERWINDOW Its data begin beyond the receive window.
TCP_OFOMERGE Its data were already among the segments that came out of order.
TCP_OFO_DROP It came out of order, and a later segment brought the same data in order.
TCP_OFO_QUEUE_PRUNE It came out of order, and was thrown out to free the socket's memory.
TCP_RFC7323_PAWS Its timestamp is older than the connection's latest (PAWS).
TCP_RFC7323_PAWS_ACK It is a late acknowledgement, with a timestamp older than the connection's latest.
TCP_RFC7323_TW_PAWS Its timestamp is older than the latest of a connection in TIME_WAIT with the same ports.
TCP_RFC7323_TSECR It echoes a timestamp that this host never sent.
TCP_LISTEN_OVERFLOW The listener's accept queue is full.
TCP_OLD_SEQUENCE Its sequence number lies before the receive window.
TCP_INVALID_SEQUENCE Its sequence number lies beyond the receive window.
TCP_INVALID_END_SEQUENCE Its data end beyond the receive window.
TCP_INVALID_ACK_SEQUENCE It acknowledges a number outside what was sent and is unacknowledged.
TCP_RESET It is a reset that TCP did not accept, or that found no connection to end.
TCP_INVALID_SYN It is a SYN inside a connection that exists.
TCP_CLOSE Its socket is in the state CLOSE.
TCP_FASTOPEN It does not fit the TCP Fast Open connection that is being set up.
TCP_OLD_ACK It acknowledges less than was acknowledged before.
TCP_TOO_OLD_ACK It acknowledges data from more than a window ago.
TCP_ACK_UNSENT_DATA It acknowledges data that were never sent.
TCP_MINTTL Its TTL is below the socket's IP_MINTTL or IPV6_MINHOPCOUNT.
TC_INGRESS A tc filter on the way in dropped it.
TC_EGRESS A tc filter on the way out dropped it.
TC_COOKIE_ERROR The tc action at which hardware left off with it no longer exists.
TC_CHAIN_NOTFOUND A tc filter sent it to a chain that does not exist.
TC_RECLASSIFY_LOOP tc filters reclassified it too often, as in a loop.
XDP An XDP program dropped it.
QDISC_DROP A qdisc dropped it.
QDISC_BURST_DROP More packets waited for a qdisc's lock than net.core.qdisc_max_burst allows.
QDISC_DROP_GENERIC A qdisc dropped it.
QDISC_DROP_OVERLIMIT A qdisc was at its limit.
QDISC_DROP_CONGESTED A qdisc dropped it early, to signal congestion.
QDISC_DROP_MAXFLOWS A qdisc had no room for another flow.
QDISC_DROP_FLOOD_PROTECTION A qdisc took its flow for a flood.
QDISC_DROP_BAND_LIMIT Its priority band in a qdisc was at its limit.
QDISC_DROP_HORIZON_LIMIT Its time to be sent lies beyond a qdisc's horizon.
QDISC_DROP_FLOW_LIMIT Its flow was at its limit in a qdisc.
QDISC_DROP_L4S_STEP_NON_ECN It waited too long in dualpi2's L4S queue, and lacks the ECN to be marked instead.
CPU_BACKLOG The CPU's backlog of received packets is full, or its flow is over the RPS flow limit.
MACVLAN_BROADCAST_BACKLOG The macvlan's queue of broadcast and multicast frames (bcqueuelen) is full.
IPVLAN_MULTICAST_BACKLOG The ipvlan's queue of broadcast and multicast frames is full.
DEV_READY The device is down, or has no queue or reader ready.
FULL_RING The device's ring is full.
TAP_FILTER The BPF filter of the tun or tap device refused it.
TAP_TXFILTER The tap device's filter of Ethernet addresses (TUNSETTXFILTER) does not list its destination.
RECURSION_LIMIT Virtual devices passed it to each other too often, as when a tunnel is routed into itself.
VXLAN_INVALID_HDR Its VXLAN header lacks the VNI flag, or has reserved bits set.
VXLAN_VNI_NOT_FOUND No VXLAN device has its VNI.
VXLAN_ENTRY_EXISTS Its source MAC address has a static or next-hop entry for another VXLAN remote.
TUNNEL_TXINFO It reached a tunnel device in external mode without the metadata that say where to send it.
NO_TX_TARGET No port or remote was found to send it to.
MAC_INVALID_SOURCE Its source MAC address is zero or a multicast one.
LOCAL_MAC Its source MAC address is the receiving device's own, as after a loop.
MAC_IEEE_MAC_CONTROL It is addressed to IEEE MAC Control, as pause frames are, which a bridge never forwards.
BRIDGE_INGRESS_STP_STATE The spanning tree state of the port that it came through does not allow forwarding.
OVS_DROP_LAST_ACTION The actions of its Open vSwitch flow ended without sending it anywhere.
OVS_DROP_ACTION_ERROR One of its flow's actions failed, such as a change to a header that it lacks.
OVS_DROP_EXPLICIT Its Open vSwitch flow has the action drop.
OVS_DROP_EXPLICIT_WITH_ERROR ovs-vswitchd met an error in the OpenFlow rules for it, such as a loop.
OVS_DROP_METER It exceeded the rate of an Open vSwitch meter.
OVS_DROP_RECURSION_LIMIT It re-entered Open vSwitch's datapath too often, as in a loop.
OVS_DROP_DEFERRED_LIMIT Its flow has more nested clones and recirculations than the datapath can defer.
OVS_DROP_FRAG_L2_TOO_LONG Open vSwitch had to fragment it again, and its link headers are too long for that.
OVS_DROP_FRAG_INVALID_PROTO Open vSwitch had to fragment it again, and it is neither IPv4 nor IPv6.
OVS_DROP_CONNTRACK The ct action failed: the table or the zone is at its limit, or NAT found no free port.
OVS_DROP_IP_TTL Its TTL ran out in Open vSwitch's dec_ttl action.
RX_DROP_U_INVALID_8023 This Wi-Fi frame could not be turned into an Ethernet frame.
RX_DROP_U_PORT_CONTROL Its Wi-Fi station is not authorised yet, or it lacks the encryption that is required.
RX_DROP_U_MESH_NO_TTL It came over a Wi-Fi mesh with a mesh TTL of zero.
RX_DROP_U_MESH_TTL_EXPIRED Its Wi-Fi mesh TTL ran out.
RX_DROP_U_MESH_RMC This multicast frame had come over the Wi-Fi mesh before.
RX_DROP_U_MESH_NOT_FORWARDING It is for another node of the Wi-Fi mesh, and this one does not forward.
"""
SENTENCES = dict(line.split(" ", 1) for line in _TABLE.replace("\n    ", " ").strip().split("\n"))
