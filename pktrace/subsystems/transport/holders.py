"""Where the kernel shows which processes there are, and who holds a port. For --pid."""

FORKED, EXITED = "sched_process_fork", "sched_process_exit"  # tracepoints
EACH_OPEN_FILE = "bpf_iter_task_file"
# Each takes the socket first, and returns 0 once that has its port. UDP has the wanted port next.
TAKE_A_PORT = {"inet_csk_listen_start": "TCP listeners", "udp_lib_get_port": "UDP ports"}
