# The service's unit has IPAddressDeny=any, which is a BPF program on its cgroup's egress hook.
FILTER='udp port 111'
UNIT=/sys/fs/cgroup/logind.service
setup() {
  mkdir $UNIT
  python - <<'END'
from tests.kernel.bpf_programs import pin, returning
pin("deny_all", "cgroup", returning(0))
END
  bpftool cgroup attach $UNIT egress pinned /sys/fs/bpf/deny_all
  serve server udp 111 UDP-RECVFROM:111,fork PIPE
}
traffic() { (echo $BASHPID > $UNIT/cgroup.procs; ask 10.0.2.2:111); }
cleanup() { rm /sys/fs/bpf/deny_all; rmdir $UNIT; }
