/* For test_uprobe.py: it sends from nested calls, and after a longjmp out of one. */
#include <arpa/inet.h>
#include <setjmp.h>
#include <ucontext.h>
static jmp_buf back;
int emit(int port)
{
	struct sockaddr_in to = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
	return sendto(socket(AF_INET, SOCK_DGRAM, 0), "x", 1, 0, (void *)&to, sizeof(to));
}
int work_inner(int port) { return emit(port) + 6; }
int work_outer(void) { emit(1); work_inner(2); emit(3); return -9; }
void work_left(void) { longjmp(back, 1); }
int main(int count, char **words)
{
#ifdef SWITCHES
	if (count > 1)
		swapcontext(0, 0);
#endif
	work_outer();
	if (!setjmp(back))
		work_left();
	return emit(4) != 1;
}
