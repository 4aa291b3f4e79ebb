// SPDX-License-Identifier: GPL-2.0-only
/*
 * Both ends of the benchmark's traffic, in one thread: traffic CLIENT-NETNS SERVER-NETNS
 *
 * Reads lines of "WORKLOAD COUNT" and answers each with the CPU time it took, in nanoseconds. A veth delivers
 * within the send call, so that time covers a packet's whole life and none of a tracer's reader.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* The build defines SERVER_ADDRESS, CLOSED_ADDRESS, SILENT_ADDRESS, MATCHED_PORT, OTHER_PORT and FOLLOWED_PACKETS. */
#define PAYLOAD_BYTES 64
#define REPLY_BYTES 1000
#define WRITE_BYTES (64 * 1024)
#define SLOW_START_WRITES 32
#define BUFFER_BYTES (4 << 20)
#define MAX_WAITING 500
#define SYN_TIMEOUT_NS 1000000000LL
#define MARGIN_NS 60000000LL
#define INTERRUPTION_NS 2000

struct flow {
	int from, to;
};

static int client_netns, server_netns;
static struct flow matched, other, stream;
static char payload[WRITE_BYTES];

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static long long cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static struct sockaddr_in endpoint(const char *address, int port)
{
	return (struct sockaddr_in){
		.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = inet_addr(address)};
}

static int socket_in(int netns, int type)
{
	const struct timeval patience = {.tv_sec = 30};
	const int size = BUFFER_BYTES;
	int fd;

	must(setns(netns, CLONE_NEWNET), "setns");
	fd = must(socket(AF_INET, type, 0), "socket");
	must(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)), "SO_RCVTIMEO");
	must(setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof(size)), "SO_RCVBUFFORCE");
	must(setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &size, sizeof(size)), "SO_SNDBUFFORCE");
	return fd;
}

static struct flow open_flow(int type, int port)
{
	const struct sockaddr_in server = endpoint(SERVER_ADDRESS, port);
	struct flow flow = {socket_in(client_netns, type), socket_in(server_netns, type)};
	const int on = 1;

	must(bind(flow.to, (const struct sockaddr *)&server, sizeof(server)), "bind");
	if (type == SOCK_STREAM)
		must(listen(flow.to, 1), "listen");
	must(connect(flow.from, (const struct sockaddr *)&server, sizeof(server)), "connect");
	if (type == SOCK_STREAM) {
		flow.to = must(accept(flow.to, NULL, NULL), "accept");
		must(setsockopt(flow.from, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "TCP_NODELAY");
	}
	return flow;
}

static void put(struct flow flow, long size)
{
	if (must(send(flow.from, payload, size, 0), "send") != size)
		errx(1, "a write was cut short");
}

static void take(struct flow flow, long size)
{
	if (must(recv(flow.to, payload, size, MSG_WAITALL), "recv") != size)
		errx(1, "fewer bytes arrived than were sent");
}

static long long exchange(struct flow flow, long size, long count)
{
	const long long start = cpu_ns();

	while (count--) {
		put(flow, size);
		take(flow, size);
	}
	return cpu_ns() - start;
}

/* The matching packets wait in their socket, alive and followed, while the others are timed. */
static long long exchange_among_followed(long count)
{
	long long spent;

	for (int i = 0; i < FOLLOWED_PACKETS; i++)
		put(matched, PAYLOAD_BYTES);
	spent = exchange(other, PAYLOAD_BYTES, count);
	for (int i = 0; i < FOLLOWED_PACKETS; i++)
		take(matched, PAYLOAD_BYTES);
	return spent;
}

static long long exchange_bulk(long count)
{
	exchange(stream, WRITE_BYTES, SLOW_START_WRITES);
	return exchange(stream, WRITE_BYTES, count);
}

static long long send_to_nobody(long count)
{
	const struct sockaddr_in nobody = endpoint(CLOSED_ADDRESS, MATCHED_PORT);
	const int fd = socket_in(client_netns, SOCK_DGRAM);
	const long long start = cpu_ns();

	while (count--)
		must(sendto(fd, payload, PAYLOAD_BYTES, 0, (const struct sockaddr *)&nobody, sizeof(nobody)),
		     "sendto");
	close(fd);
	return cpu_ns() - start;
}

/* Each has a request and a reply, and the client closes first. Or the server resets it, with the request unread. */
static long long open_connections(long count, int resets)
{
	const struct sockaddr_in server = endpoint(SERVER_ADDRESS, MATCHED_PORT);
	const long long start = cpu_ns();
	static int listener;

	if (!listener) {
		listener = socket_in(server_netns, SOCK_STREAM);
		must(bind(listener, (const struct sockaddr *)&server, sizeof(server)), "bind");
		must(listen(listener, 1), "listen");
	}
	while (count--) {
		struct flow flow = {.from = socket_in(client_netns, SOCK_STREAM)};

		must(connect(flow.from, (const struct sockaddr *)&server, sizeof(server)), "connect");
		flow.to = must(accept(listener, NULL, NULL), "accept");
		if (resets) {
			put(flow, PAYLOAD_BYTES);
			close(flow.to);
			close(flow.from);
			continue;
		}
		exchange(flow, PAYLOAD_BYTES, 1);
		exchange((struct flow){flow.to, flow.from}, REPLY_BYTES, 1);
		close(flow.from);
		close(flow.to);
	}
	return cpu_ns() - start;
}

/* Goes on from the port at which the last call stopped. */
static long long scan_ports(long count)
{
	const long long start = cpu_ns();
	static int port;

	while (count--) {
		const struct sockaddr_in closed = endpoint(CLOSED_ADDRESS, ++port);
		const int fd = socket_in(client_netns, SOCK_STREAM);

		if (!connect(fd, (const struct sockaddr *)&closed, sizeof(closed)) || errno != ECONNREFUSED)
			errx(1, "port %d did not refuse", port);
		close(fd);
	}
	return cpu_ns() - start;
}

static long long clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* A timer sends each SYN again. So this spins meanwhile, and adds up the time that interrupts take from it. */
static long long await_timeouts(long count)
{
	const struct sockaddr_in silent = endpoint(SILENT_ADDRESS, MATCHED_PORT);
	const long long start = clock_ns();
	long long taken = 0, before, now;
	int fds[MAX_WAITING];

	if (count > MAX_WAITING)
		errx(2, "at most %d connections can wait", MAX_WAITING);
	for (int i = 0; i < count; i++) {
		fds[i] = socket_in(client_netns, SOCK_STREAM | SOCK_NONBLOCK);
		if (!connect(fds[i], (const struct sockaddr *)&silent, sizeof(silent)) || errno != EINPROGRESS)
			err(1, "connect");
	}
	usleep((start + SYN_TIMEOUT_NS - MARGIN_NS - clock_ns()) / 1000);
	for (before = clock_ns(); (now = clock_ns()) < start + SYN_TIMEOUT_NS + 2 * MARGIN_NS; before = now)
		taken += now - before >= INTERRUPTION_NS ? now - before : 0;
	for (int i = 0; i < count; i++) {
		struct tcp_info info;
		socklen_t size = sizeof(info);

		must(getsockopt(fds[i], IPPROTO_TCP, TCP_INFO, &info, &size), "TCP_INFO");
		if (info.tcpi_total_retrans != 1)
			errx(1, "a SYN was sent again %u times, not once", info.tcpi_total_retrans);
		close(fds[i]);
	}
	return taken;
}

static long long run(const char *workload, long count)
{
	if (!strcmp(workload, "matched"))
		return exchange(matched, PAYLOAD_BYTES, count);
	if (!strcmp(workload, "unmatched"))
		return exchange(other, PAYLOAD_BYTES, count);
	if (!strcmp(workload, "followed"))
		return exchange_among_followed(count);
	if (!strcmp(workload, "tcp"))
		return exchange_bulk(count);
	if (!strcmp(workload, "transfer"))
		return exchange(stream, WRITE_BYTES, count);
	if (!strcmp(workload, "dropped"))
		return send_to_nobody(count);
	if (!strcmp(workload, "connections"))
		return open_connections(count, 0);
	if (!strcmp(workload, "resets"))
		return open_connections(count, 1);
	if (!strcmp(workload, "timeouts"))
		return await_timeouts(count);
	if (!strcmp(workload, "scan"))
		return scan_ports(count);
	errx(2, "unknown workload '%s'", workload);
}

int main(int argc, char **argv)
{
	char workload[16];
	long count;

	if (argc != 3)
		errx(2, "usage: traffic CLIENT-NETNS SERVER-NETNS");
	client_netns = must(open(argv[1], O_RDONLY), argv[1]);
	server_netns = must(open(argv[2], O_RDONLY), argv[2]);
	matched = open_flow(SOCK_DGRAM, MATCHED_PORT);
	other = open_flow(SOCK_DGRAM, OTHER_PORT);
	stream = open_flow(SOCK_STREAM, OTHER_PORT);

	while (scanf("%15s %ld", workload, &count) == 2 && count >= 0) {
		printf("%lld\n", run(workload, count));
		fflush(stdout);
	}
	return 0;
}
