/* SPDX-License-Identifier: GPL-2.0-only */
/* A connect or a send that fails before there is a packet. The filter sees the packet that it would have sent. */
#pragma once

#include "evidence.h"
#include "gate.h"

#define ICMP_ECHO 8
#define ICMPV6_ECHO 128
#define TCP_FLAG_SYN 2
/* Those that routing and binding give. Any other comes from a packet, or is the caller's own mistake. */
#define EARLY_ERROR(error) \
	((error) == 13 /* EACCES */ || (error) == 22 /* EINVAL */ || (error) == 90 /* EMSGSIZE */ || \
	 (error) == 99 /* EADDRNOTAVAIL */ || (error) == 101 /* ENETUNREACH */ || (error) == 113 /* EHOSTUNREACH */)

/* False unless it is for an IP address. Without one, the socket's peer is meant. */
GLOBAL int imagine_packet(struct scratch *scratch, u64 sk, u64 address)
{
	if (!scratch)
		return false;
	struct view *view = &scratch->view;
	struct endpoint to = {};
	u32 family = GET(sock, sk, __sk_common.skc_family), protocol = GET(sock, sk, sk_protocol);
	u8 *ip = view->frame + ETH_HLEN, *transport = ip + 20;

	if (address) {
		copy_from(&to, sizeof(to), address);
	} else {
		to = (struct endpoint){ family, GET(sock, sk, __sk_common.skc_dport), GET(sock, sk, __sk_common.skc_daddr), {} };
		if (family == AF_INET6 && FIELD_EXISTS(sock, __sk_common.skc_v6_daddr))
			copy_from(to.ipv6, 16, ADDRESS(sock, sk, __sk_common.skc_v6_daddr));
	}
	if (family == AF_INET6 && to.family == AF_INET && protocol == IPPROTO_TCP)
		return false;	/* the call for IPv6 that has made this one reports it */
	if (is_mapped(&to)) {
		to.family = AF_INET;
		to.ipv4 = to.ipv6[3];
	}
	if ((family != AF_INET && family != AF_INET6) || (to.family != AF_INET && to.family != AF_INET6))
		return false;
	copy_from(view, offsetof(struct view, frame) + ETH_HLEN + 60, 0);	/* zeros */
	if (to.family == AF_INET) {
		*(u16 *)(ip - 2) = swap16(ETH_P_IP);
		ip[0] = 0x45, ip[9] = protocol;
		copy_from(ip + 12, 4, ADDRESS(sock, sk, __sk_common.skc_rcv_saddr));
		bpf_probe_read_kernel(ip + 16, 4, &to.ipv4);
	} else {
		*(u16 *)(ip - 2) = swap16(ETH_P_IPV6);
		ip[0] = 0x60, ip[6] = protocol;
		if (FIELD_EXISTS(sock, __sk_common.skc_v6_rcv_saddr))
			copy_from(ip + 8, 16, ADDRESS(sock, sk, __sk_common.skc_v6_rcv_saddr));
		bpf_probe_read_kernel(ip + 24, 16, to.ipv6);
		transport = ip + 40;
	}
	if (protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6) {
		transport[0] = protocol == IPPROTO_ICMP ? ICMP_ECHO : ICMPV6_ECHO;
	} else {
		*(u16 *)transport = swap16(GET(sock, sk, __sk_common.skc_num));
		*(u16 *)(transport + 2) = to.port;
		transport[12] = 0x50, transport[13] = TCP_FLAG_SYN;
	}
	u32 length = (to.family == AF_INET ? 20 : 40) + (protocol == IPPROTO_TCP ? 20 : 8);

	set_ip_length(view, ETH_HLEN, *(u16 *)(ip - 2), length);
	view->length = view->captured = ETH_HLEN + length;
	view->outbound = true;
	view->pkt_type = PACKET_OUTGOING;
	return true;
}

/* The call is told as a log of one hop. `roots` has its arguments, the socket and the address first. */
GLOBAL int report_call(struct roots *roots, u64 cookie, u32 error)
{
	u32 flags = POSITION_OF(cookie);

	if (!roots || !shared.admitting || !(flags & CALL_IS_HOOK || EARLY_ERROR(error)))
		return 0;
	u64 sk = flags & CALL_HAS_SOCKET ? GET(socket, roots->value[0], sk) : roots->value[0];
	u64 address = flags & CALL_HAS_MESSAGE ? GET(msghdr, roots->value[1], msg_name) : roots->value[1];
	u64 net = GET(sock, sk, __sk_common.skc_net.net);
	struct owner owner = {};

	/* What a stream's send reports has befallen its packets. */
	if (flags & CALL_HAS_MESSAGE && !(flags & CALL_IS_HOOK) && GET(sock, sk, sk_type) == SOCK_STREAM)
		return 0;
	u32 owned = SETTING(PROCESSES) && is_watched(bpf_get_current_task()) ? IS_OWNED : 0;
	struct scratch *scratch = is_eligible(owned) ? claim_scratch() : NULL;

	if (!scratch)
		return 0;
	if (imagine_packet(scratch, sk, address) && current_process(&owner)) {
		if (SETTING(NEEDS_PLACE))
			fill_place(scratch, 0, 0, net);
		scratch->view.pid = owner.pid;
		__builtin_memcpy(scratch->view.comm, owner.comm, sizeof(owner.comm));
		/* A reply that NAT would have translated back may have no source address yet, so its hint must do. */
		if ((filter(&scratch->view) || view_may_be_awaited(&scratch->view)) && !is_unsampled()) {
			struct log *log = &scratch->log;

			open_log(log, NO_SLOT, PACKET_ASKS);
			log->net = net;
			announce_namespace(GET(net, net, ns.inum), GET(net, net, net_cookie));
			add_hop(log, 0, 0, 0, GET(sock, sk, sk_mark), FUNCTION_OF(cookie));
			note_process(log, NOTE_SENDER, &owner);
			note_if_owned(log, owned);
			note_view(log, scratch);
			note_result(log, 0, -(s64)error);
			roots->value[MAX_EVIDENCE_ARGUMENTS] = sk;
			record_evidence(log, roots, cookie >> COOKIE_EVIDENCE);
			send_last_part(log, END_CALL);
		}
	}
	release_scratch(scratch);
	return 0;
}
