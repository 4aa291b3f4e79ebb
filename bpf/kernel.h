/* SPDX-License-Identifier: GPL-2.0-only */
/* The kernel fields that pktrace reads, and the differences between kernels. libbpf finds their offsets. */
#pragma once

#include "helpers.h"
#include "settings.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { void *net; } possible_net_t;

struct sk_buff {
	void *sk, *dev, *head, *data;
	unsigned long _skb_refdst, _nfct;
	char cb[48];
	u32 len, data_len, mark, tail, end;
	int skb_iif;
	u16 protocol, transport_header, network_header, mac_header, vlan_proto, vlan_tci;
	u8 pkt_type:3, ip_summed:2;
	u8 vlan_present:1;	/* until 0c4b2d370514 ("net: remove skb->vlan_present"), in 6.2 */
};

struct skb_shared_info { u8 nr_frags; void *frag_list; };
struct device { void *parent; };
struct list_head { void *next; };
struct net_device {
	char name[16];
	int ifindex;
	u32 mtu;
	u16 type;
	unsigned long state;
	possible_net_t nd_net;
	void *ip_ptr, *ip6_ptr;
	struct device dev;
	struct list_head dev_list;
};
struct ipv4_devconf { int data[1]; };
struct in_device { struct ipv4_devconf cnf; void *ifa_list; };
struct in_ifaddr { void *ifa_next; u32 ifa_local; };
struct ipv6_devconf { int forwarding; u8 force_forwarding; /* from 6.17 */ };
struct inet6_dev { struct ipv6_devconf cnf; struct list_head addr_list; };
struct ns_common { u32 inum; };
struct netns_ipv4 { int sysctl_tcp_wmem[3], sysctl_tcp_rmem[3]; u8 sysctl_tcp_window_scaling, sysctl_tcp_moderate_rcvbuf; };
struct netns_ipv6 { void *devconf_all; };
struct netns_nftables { u8 gencursor; };
struct net {
	struct ns_common ns;
	struct netns_ipv4 ipv4;
	struct netns_ipv6 ipv6;
	struct netns_nftables nft;
	struct list_head dev_base_head;
	void *loopback_dev;
	u64 net_cookie;
};
struct dst_entry { void *dev; unsigned long _metrics; short error; };
struct in6_addr { union { u8 u6_addr8[16]; } in6_u; };
struct inet6_ifaddr { struct in6_addr addr; struct list_head if_list; };
struct sock_common {
	u32 skc_rcv_saddr, skc_daddr;
	u16 skc_num, skc_dport, skc_family;
	u8 skc_state, skc_ipv6only:1;
	unsigned long skc_flags;
	possible_net_t skc_net;
	struct in6_addr skc_v6_rcv_saddr, skc_v6_daddr;
};
typedef struct { int owned; } socket_lock_t;
struct sock {
	struct sock_common __sk_common;
	socket_lock_t sk_lock;
	void *sk_socket, *sk_dst_cache;
	u16 sk_type, sk_protocol;
	u32 sk_ack_backlog, sk_max_ack_backlog, sk_mark;
	int sk_sndbuf, sk_rcvbuf, sk_wmem_queued, sk_err;
	unsigned long sk_max_pacing_rate;
	u8 sk_userlocks:4, sk_shutdown;
};
struct inet_sock { u16 inet_sport; };
struct inet_connection_sock { u32 icsk_rto; u8 icsk_probes_out; struct { u32 lrcvtime; } icsk_ack; };
struct minmax_sample { u32 v; };
struct minmax { struct minmax_sample s[3]; };
struct tcp_options_received { u16 snd_wscale:4, rcv_wscale:4; };
struct tcp_sock {
	u32 chrono_start, chrono_stat[3], srtt_us, mss_cache, snd_cwnd, snd_cwnd_clamp, window_clamp;
	u32 snd_una, snd_nxt, write_seq, snd_wl1, snd_wnd, rcv_nxt, copied_seq, rcv_wnd, lsndtime, rcv_tstamp, total_retrans;
	u64 bytes_sent, bytes_retrans, bytes_acked, bytes_received;
	struct minmax rtt_min;
	struct tcp_options_received rx_opt;
	u8 chrono_type:2, nonagle:4;
};
struct socket { void *file, *sk; };
struct msghdr { void *msg_name; };
struct file { void *f_inode, *private_data; u32 f_flags; };
struct files_struct { void *fdt; };
struct fdtable { void *fd; };
struct inode { unsigned long i_ino; };
struct thread_info { u32 preempt_count; };	/* on arm64 */
struct sched_entity { void *cfs_rq; };
struct cfs_bandwidth { s64 period; u64 quota; int nr_throttled; };
struct task_group { void *parent; struct cfs_bandwidth cfs_bandwidth; };
struct upid { int nr; };
struct pid { u32 level; struct upid numbers[]; };
typedef struct { int counter; } atomic_t;
struct signal_struct { atomic_t live; };
struct task_struct {
	struct thread_info thread_info;
	struct sched_entity se;
	u32 __state, flags;
	int softirq_disable_cnt, exit_code;
	u64 start_time, self_exec_id;
	void *group_leader, *files, *sched_task_group, *thread_pid, *signal;
	char comm[16];
};
struct nf_hook_state { u8 hook, pf; void *net; };
struct xdp_buff { void *data, *data_end, *data_hard_start, *rxq; };
struct xdp_rxq_info { void *dev; };

#pragma clang attribute pop

struct words { u64 word[8]; };

#define ETH_HLEN 14
#define ETH_P_802_3_MIN 0x0600
#define ETH_P_IP 0x0800
#define ETH_P_ARP 0x0806
#define ETH_P_TEB 0x6558
#define ETH_P_8021Q 0x8100
#define ETH_P_IPV6 0x86dd
#define ETH_P_8021AD 0x88a8
#define ARPHRD_ETHER 1
#define ARPHRD_LOOPBACK 772
#define ARPHRD_NETLINK 824
#define ARPHRD_VSOCKMON 826
#define PACKET_BROADCAST 1
#define PACKET_MULTICAST 2
#define PACKET_OUTGOING 4
#define PACKET_LOOPBACK 5
#define SOCK_STREAM 1
#define SOCK_RAW 3
#define SOCK_SEQPACKET 5
#define AF_INET 2
#define AF_INET6 10
#define AF_PACKET 17
#define IPPROTO_ICMP 1
#define IPPROTO_IPIP 4
#define IPPROTO_TCP 6
#define IPPROTO_UDP 17
#define IPPROTO_IPV6 41
#define IPPROTO_GRE 47
#define IPPROTO_ESP 50
#define IPPROTO_ICMPV6 58
#define IPPROTO_SCTP 132
#define IPPROTO_MPTCP 262
#define TCP_FLAG_FIN 1
#define TCP_FLAG_SYN 2
#define TCP_FLAG_RST 4
#define TCP_FLAG_ACK 16
#define TCP_TIME_WAIT 6
#define TCP_LISTEN 10
#define TCP_NEW_SYN_RECV 12
#define PF_EXITING 4
#define PF_KTHREAD 0x00200000
#define HEADER_UNSET 0xffff
#define RTAX_MTU 2
#define RTAX_WINDOW 3
#define XDP_PASS 2

#define ADDRESS(type, object, field) ((u64)&((struct type *)(object))->field)
#define FIELD_TYPE(type, field) typeof(((struct type *)0)->field)
#define FIELD_INFO(type, field, what) __builtin_preserve_field_info(((struct type *)0)->field, what)
#define FIELD_EXISTS(type, field) FIELD_INFO(type, field, 2)

/*
 * Every read yields a plain number, and 0 where the address is bad.
 *
 * With bpf_rdonly_cast (6.2) an address is cast to a struct that is nothing but bytes, and a read is one
 * guarded load.
 *
 *	PEEK(type, address)		the value at an address
 *	GET(struct, address, field)	a field of the struct at an address
 *	OPEN(struct, address)		one cast for several READ(opened, field)
 */
#if DIRECT_LOADS
#define OPEN(type, address) ((struct type *)bpf_rdonly_cast(address, SETTING(RAW_TYPE)))
#define READ(object, field) ((u64)(object)->field)
#define PEEK(type, address) (*(type *)bpf_rdonly_cast(address, SETTING(RAW_TYPE)))
#else
#define OPEN(type, address) ((struct type *)(address))
#define READ(object, field) ((u64)PEEK(typeof((object)->field), &(object)->field))
#define PEEK(type, address) ({ type peeked_; bpf_probe_read_kernel(&peeked_, sizeof(peeked_), (void *)(address)); peeked_; })
#endif

#define GET(type, object, field) ((u64)PEEK(FIELD_TYPE(type, field), ADDRESS(type, object, field)))
#define GET_BITS(type, object, field) \
	(PEEK(u64, (object) + FIELD_INFO(type, field, 0)) << FIELD_INFO(type, field, 4) >> FIELD_INFO(type, field, 5))

INLINE void copy_from(void *to, u64 size, u64 address)
{
	bpf_probe_read_kernel(to, size, (void *)address);
}

/* The bits of a word's bytes before its first NUL, and some of that NUL's. */
INLINE u64 before_nul(u64 word)
{
	u64 nuls = (word - 0x0101010101010101) & ~word & 0x8080808080808080;

	return (nuls - 1) & ~nuls;
}

/* Names have leftovers after their end, which must not reach a filter or a recording. */
INLINE void copy_name(char (*to)[16], u64 address)
{
#if DIRECT_LOADS
	struct words *name = OPEN(words, address);
	u64 first = READ(name, word[0]), second = READ(name, word[1]);
	u32 *halves = __builtin_assume_aligned(to, 4);

	second &= before_nul(first) >> 63 ? before_nul(second) & ~0ULL >> 8 : 0;
	first &= before_nul(first);
	halves[0] = first, halves[1] = first >> 32, halves[2] = second, halves[3] = second >> 32;
#else
	__builtin_memset(__builtin_assume_aligned(to, 4), 0, 16);
	bpf_probe_read_kernel_str(to, 16, (void *)address);
#endif
}

INLINE u64 shared_info_of(u64 skb)
{
	return GET(sk_buff, skb, head) + GET(sk_buff, skb, end);
}

/* skb_shared_info.frags has changed its type twice, but not its place at the struct's end or its layout. */
struct page_fragment { u64 page; u32 length, offset; };
struct skb_shared_info___tail { void *destructor_arg; } __attribute__((preserve_access_index));

INLINE u64 fragments_of(u64 shared_info)
{
	return ADDRESS(skb_shared_info___tail, shared_info, destructor_arg) + sizeof(void *);
}

INLINE bool has_vlan_tag(u64 skb)
{
	if (FIELD_EXISTS(sk_buff, vlan_present))
		return GET_BITS(sk_buff, skb, vlan_present);
	return GET(sk_buff, skb, vlan_proto);
}

INLINE u64 route_of(u64 skb)
{
	return GET(sk_buff, skb, _skb_refdst) & ~1ULL;
}

/* skb->dev shares its place with other things, so it counts as a device only if its namespace agrees. */
INLINE u64 namespace_of_device(u64 dev)
{
	if ((s64)dev >= 0)
		return 0;
	u64 net = GET(net_device, dev, nd_net.net);
	if ((s64)net >= 0)
		return 0;
	return GET(net_device, GET(net, net, loopback_dev), nd_net.net) == net ? net : 0;
}
