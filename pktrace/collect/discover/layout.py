"""Where the kernel keeps what the programs read. A hardened one shows no symbols for variables."""

from __future__ import annotations

import itertools
import mmap

from pktrace import abi
from pktrace.collect.load.memory import Shared
from pktrace.collect.load.templates import Templates
from pktrace.errors import CannotTrace
from pktrace.kernel.btf import DATASEC, INT, PTR, STRUCT, VAR, Btf
from pktrace.kernel.host import read_text

_GIB = 1 << 30
_SEARCHED_GIB = 1 << 13  # on either side
_WORD = (1 << 64) - 1


def _unknown(what: str) -> CannotTrace:
    return CannotTrace(
        f"pktrace does not know this kernel's layout, and would misread it: {what}. "
        "Try a newer pktrace, or report this."
    )


def require_widths(kernel: Btf, own: Btf) -> None:
    """libbpf finds the offsets of the fields of bpf/kernel.h, and would let one be read too wide."""
    for name in abi.KERNEL_STRUCTS:
        mine, theirs = own.find(name, STRUCT), kernel.find(name, STRUCT)
        for member in own.members(mine) if mine and theirs else ():
            found = theirs and kernel.members_by_name(theirs).get(member.name)
            if found and not member.bit_size and own.resolve(member.type).kind in (INT, PTR):
                bits, wanted = found.bit_size or 8 * kernel.size(found.type), 8 * own.size(member.type)
                if bits < wanted or found.bit_offset % 8:
                    raise _unknown(f"{name}.{member.name} has {bits} bits, not {wanted}")


def has_known_fragments(btf: Btf) -> bool:
    """Whether skb_shared_info.frags is where bpf/kernel.h takes it to be, and like its page_fragment."""
    before = btf.offset("skb_shared_info", "destructor_arg")
    return before is not None and any(
        [btf.place(f"skb_shared_info.frags.{name}") for name in names]
        == [(8 * before + at, bits) for at, bits in ((64, 64), (128, 32), (160, 32))]
        for names in (("netmem", "len", "offset"), ("bv_page", "bv_len", "bv_offset"))
    )


class Layout:
    def __init__(self, btf: Btf, templates: Templates) -> None:
        self._btf, self._templates = btf, templates
        self.shows_interrupts = False  # known after `share`
        self._own = self._follow(self._object("cpus"), "bpf_array", "pptrs")
        if not self._own:
            raise _unknown("where it keeps a map's memory for each CPU")

    def _object(self, map_name: str) -> int:
        return self._templates.bearings(self._templates.object.map_fd(map_name)).object

    def _word(self, address: int) -> int:
        return int.from_bytes(self._templates.read_memory(address)[:8], "little")

    def _follow(self, address: int, struct_name: str, member: str) -> int:
        """0 if there is nothing to follow."""
        offset = self._btf.offset(struct_name, member)
        return self._word(address + offset) if address and offset is not None else 0

    def share(self, shared: Shared) -> list[str]:
        """Tells the programs that are loaded from now on. Returns notices."""
        # From 6.2 to 6.14, x86 has the count in a struct. arm64 has it in the task.
        hot, in_hot = self.per_cpu("pcpu_hot"), self._btf.offset("pcpu_hot", "preempt_count")
        count = hot + in_hot if hot and in_hot is not None else self.per_cpu("__preempt_count")
        shared.set_item("per_cpu", 0, abi.PER_CPU.pack(abi.PerCpu(own=self._own, preempt_count=count)))
        shared.set("has_one_cpu", read_text("/sys/devices/system/cpu/possible").strip() == "0")
        struct_page = self._btf.find("page", STRUCT)
        size = struct_page.size_or_type if struct_page else 0
        self._templates.settings["PAGE_STRUCT_SHIFT"] = size.bit_length() - 1
        page, memory = self._some_page(size) if has_known_fragments(self._btf) else (0, 0)
        shared.set("page_memory", memory)
        shared.set("page_array", page)
        notices = []
        self.shows_interrupts = bool(count) or self._btf.offset("thread_info", "preempt_count") is not None
        if not self.shows_interrupts:
            notices.append(
                "This kernel does not show whether it is in an interrupt, so senders are not named."
            )
        if not page:
            notices.append(
                "This kernel's memory layout could not be found, so headers that a driver leaves in page "
                "fragments are matched only once the kernel has pulled them."
            )
        return notices

    def busy_flag(self, program: int) -> int:
        """The per-CPU address of the word that says that it is running."""
        return self._follow(self._templates.bearings(program).object, "bpf_prog", "active")

    def miss_counter(self, program: int) -> int:
        """The per-CPU address of the count of its skips."""
        stats = self._follow(self._templates.bearings(program).object, "bpf_prog", "stats")
        offset = self._btf.offset("bpf_prog_stats", "misses")
        return stats + offset if stats and offset is not None else 0

    def per_cpu(self, name: str) -> int:
        """The per-CPU address of one of the kernel's variables; 0 if it is not known."""
        if not self._btf_id(name):
            return 0
        return self._templates.address_of(name) or self._beside_the_run_queue(name)

    def _beside_the_run_queue(self, name: str) -> int:
        """BTF says how far apart the variables are, and a task leads to one of them on its CPU."""
        section = self._btf.find(".data..percpu", DATASEC)
        offsets = dict(zip(section.extra[0::3], section.extra[1::3])) if section else {}
        wanted, known = (offsets.get(self._btf_id(each)) for each in (name, "runqueues"))
        here = self._templates.bearings(0)
        queue = self._follow(here.scheduler_queue, "cfs_rq", "rq")
        if wanted is None or known is None or not queue:
            return 0
        return queue - known + wanted - (here.cpu - self._own) & _WORD

    def _btf_id(self, variable: str) -> int:
        found = self._btf.find(variable, VAR)
        return found.id if found else 0

    def _some_page(self, size: int) -> tuple[int, int]:
        """The address of a struct page, which has that size, and the address of its bytes; or zeros."""
        if not size or size & size - 1:
            return 0, 0
        array, memory = map(self._templates.address_of, ("vmemmap_base", "page_offset_base"))
        return (self._word(array), self._word(memory)) if array and memory else self._page_of_the_ring(size)

    def _page_of_the_ring(self, struct_size: int) -> tuple[int, int]:
        """The ring's first page is known by its contents. Both arrays begin at a multiple of 1 GiB."""
        ring_map = self._object("ring")
        ring, at = self._follow(ring_map, "bpf_ringbuf_map", "rb"), self._btf.offset("bpf_ringbuf", "pages")
        if not ring or at is None:
            return 0, 0
        mark = self._word(ring + at)
        page = self._word(mark)
        nearest = ring_map - ring_map % _GIB + page // struct_size * mmap.PAGESIZE % _GIB
        for distance, sign in itertools.product(range(_SEARCHED_GIB), (1, -1)):
            if self._word((address := nearest + sign * distance * _GIB & _WORD) + at) == mark:
                return page, address
        return 0, 0
