/* A kernel with one type and one signature of each kind, for the tests of BTF, field paths and discovery. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u16 __be16;

enum state { DOWN = -1, UP = 7 };
enum wide { HUGE = 1ULL << 40 };
struct sock_common { u16 skc_family; volatile u8 skc_state; };
struct sock { u64 first; struct sock_common __sk_common; int sk_err; };
struct queue { u16 length; u32 limits[2][3]; };
struct net_device { char name[16]; u32 mtu; enum state state; struct queue queues[4]; };

struct sk_buff {
	struct sk_buff *next;
	union {
		struct { struct net_device *dev; const struct sock *sk; };
		u64 scratch;
	};
	char cb[48];
	__be16 protocol;
	u16 pkt_type:3, cloned:1, straddling:9;
	int delta:5;
	enum wide wide;
};

struct nft_pktinfo { struct sk_buff *skb; };
struct small { u32 a, b; };
struct pair { u64 a, b; };
struct large { u64 a, b, c; };

int plain(struct sk_buff *skb);
_Bool constant(int a, const struct sk_buff *skb);
u16 constant_pointer(struct sk_buff *const skb);
enum state indirect(struct sk_buff **skb);
void carried(void *expression, void *registers, const struct nft_pktinfo *packet);
void carried_and_direct(const struct nft_pktinfo *packet, struct sk_buff *skb);
struct sk_buff *two(struct sock *sk, struct sk_buff *to, const struct sk_buff *from);
void far_apart(struct sk_buff *skb, int b, int c, int d, int e, int f, struct sk_buff *other);
long after_small(struct small a, struct sk_buff *skb);
void after_pair(struct pair a, struct sk_buff *skb);
void after_large(struct large a, struct sk_buff *skb);
struct pair gives_pair(struct sk_buff *skb);
struct large gives_large(struct sk_buff *skb);
void variable(struct sk_buff *skb, const char *format, ...);
void many(int a, int b, int c, int d, int e, int f, int g, int h, int i, int j, int k, int l, struct sk_buff *skb);
struct sk_buff *only_returns(struct sock *sk);
void callback(int (*function)(struct sk_buff *));
void __traceiter_kfree_skb(void *data, struct sk_buff *skb);

/* BTF describes only what is used. */
struct sock a_socket;
struct net_device a_device;
void *volatile used;

void use(void)
{
	used = plain, used = constant, used = constant_pointer, used = indirect, used = carried;
	used = carried_and_direct, used = two, used = far_apart, used = after_small, used = after_pair;
	used = after_large, used = gives_pair, used = gives_large, used = variable, used = many;
	used = only_returns, used = callback, used = __traceiter_kfree_skb;
}
