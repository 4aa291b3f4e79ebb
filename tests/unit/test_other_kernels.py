"""Kernels that the lab lacks, as BTF made from a few lines of C and as records."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

import pktrace
from pktrace import abi
from pktrace.cli.main import main
from pktrace.collect.discover import discovery, evidence, facts, layout
from pktrace.collect.discover.discovery import Signatures
from pktrace.collect.load import faults
from pktrace.collect.load.probes import Numbering
from pktrace.collect.request import Fault
from pktrace.errors import CannotTrace
from pktrace.kernel import bpf, host
from pktrace.kernel.btf import FUNC, Btf
from pktrace.kernel.symbols import Symbol
from pktrace.subsystems.core import security
from pktrace.subsystems.framework.declarations import DROP, HELPERS
from pktrace.subsystems.framework.light import only_tests_rules, runs_for_each_rule
from pktrace.subsystems.netfilter import conntrack
from scripts.generate_abi import object_btf
from tests.unit import builders
from tests.unit.small_kernel import compile_to_btf, compiler_confirms
from tests.unit.streams import verdict_of

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
SKB = "struct sk_buff { long first; char cb[48]; }; struct sock { int a; }; struct socket { int a; };"
MODULES = f"""{SKB}
typedef unsigned long long u64;
struct nf_hook_state {{ char hook; }};
struct nft_pktinfo {{ struct sk_buff *skb; struct nf_hook_state *state; }};
struct nft_table {{ long first; unsigned short family:6, flags:8; char *name; }};
struct nft_rule_blob {{ unsigned long size; char data[]; }};
struct nft_rule_dp {{ u64 is_last:1, dlen:12, handle:42; char data[] __attribute__((aligned(8))); }};
struct nft_chain {{ struct nft_rule_blob *blob_gen_0, *blob_gen_1; struct nft_table *table; char *name; }};
struct nft_base_chain {{ long first; char policy; struct nft_chain chain; }};
struct nft_regs {{ union {{ int data[20]; struct {{ int code; void *chain; }} verdict; }}; }};
struct nft_expr {{ void *ops; }};
struct xt_table_info {{ unsigned size, number; char entries[]; }};
struct xt_table {{ long first; struct xt_table_info *private; char name[32]; }};
struct ebt_table {{ long list[3]; char name[32]; }};
struct nf_conntrack_tuple {{
    struct {{ int u3[4]; short u, l3num; }} src; struct {{ int u3[4]; short u; }} dst;
}};
struct nf_conn {{ struct {{ long node; struct nf_conntrack_tuple tuple; }} tuplehash[2]; long status; }};
struct nft_base_chain a; struct nft_rule_dp b; struct xt_table c; struct nf_conn d; struct ebt_table e;
struct nft_rule_blob f; struct xt_table_info g; struct nft_table h; struct nft_regs i;
int nft_do_chain(struct nft_pktinfo *pkt, void *priv) {{ return 0; }}
void nft_lookup_eval(struct nft_expr *expr, struct nft_regs *regs, struct nft_pktinfo *pkt) {{}}
int ipt_do_table(void *priv, struct sk_buff *skb, struct nf_hook_state *state) {{ return 0; }}
int ebt_do_table(void *priv, struct sk_buff *skb, struct nf_hook_state *state) {{ return 0; }}
int nf_conntrack_in(struct sk_buff *skb) {{ return 0; }}
"""


def btf_of(source):
    return Btf(compile_to_btf(source))


def functions_of(btf):
    return [f._replace(symbols=[Symbol(1, False)]) for f in Signatures(btf, "vmlinux").skb_functions()]


def evidence_at(btf, function):
    found = evidence.locate_evidence(btf, "vmlinux", functions_of(btf))
    return {each.name: each for each in found if each.function == function}


def set_up(source):
    """The offsets and the roles that the programs would get, and the notices."""
    btf, shared, notices = btf_of(source), {}, []
    offsets = facts.Offsets(SimpleNamespace(set_offset=shared.__setitem__), notices.append)
    offsets.learn(btf)
    numbering = Numbering(False, False, False)
    return shared, {f.name: numbering.probe(offsets.vetted(f)).role for f in functions_of(btf)}, notices


def test_a_known_layout_is_read_where_the_compiler_puts_it():
    shared, roles, notices = set_up(MODULES)

    assert notices == []
    assert {"NFT_CHAIN", "NFT_EXPRESSION", "XTABLES"} <= set(roles.values())
    at = "__builtin_offsetof(struct {})".format
    claims = {
        "chain_name": at("nft_chain, name"),
        "table_name": at("nft_table, name"),
        "chain_policy": f"{at('nft_base_chain, chain')} - {at('nft_base_chain, policy')}",
        "conn_tuple": at("nf_conn, tuplehash[0].tuple"),
        "conn_status": at("nf_conn, status"),
        "xtable_entries": at("xt_table_info, entries"),
    }
    assert compiler_confirms(MODULES, [f"{place} == {shared[name]}" for name, place in claims.items()])


@pytest.mark.parametrize(
    ("known", "other", "offset", "passive", "notice"),
    [
        ("blob_gen_0", "rules_gen_0", "chain_name", "nft_do_chain nft_lookup_eval", "nftables"),  # RHEL 9.2
        ("*blob_gen_1", "*between, *blob_gen_1", "chain_name", "nft_do_chain nft_lookup_eval", "nftables"),
        ("dlen:12", "dlen:13", "chain_name", "nft_do_chain nft_lookup_eval", "nftables"),
        (
            "*table; char *name",
            "*table; char name[32]",
            "table_name",
            "nft_do_chain nft_lookup_eval",
            "nftables",
        ),
        ("size, number", "size, count", "xtable_private", "ipt_do_table", "iptables-legacy"),
        ("short u, l3num", "short l3num, u", "conn_tuple", "", "--conntrack"),
    ],
)
def test_an_unknown_layout_is_not_read(known, other, offset, passive, notice):
    shared, roles, [said] = set_up(MODULES.replace(known, other))

    assert offset not in shared and notice in said
    assert {name for name, role in roles.items() if role == "PASSIVE"} == set(passive.split())


def test_a_packet_is_not_sought_at_the_start_of_a_struct_that_has_it_elsewhere():
    _, roles, _ = set_up(MODULES.replace("nft_pktinfo { ", "nft_pktinfo { long first; "))
    assert "nft_do_chain" not in roles and "ipt_do_table" in roles


def test_a_bridges_table_is_not_taken_for_one_of_x_tables_where_that_is_built_in():
    name = evidence_at(btf_of(MODULES), "ebt_do_table")["table"].field
    assert compiler_confirms(MODULES, [f"__builtin_offsetof(struct ebt_table, name) == {name.offset}"])


def test_a_function_with_other_arguments_is_only_a_hop():
    btf = btf_of(f"""{SKB} struct nf_hook_state {{ char pf; }}; struct msghdr {{ int a; }};
        void ipt_do_table(struct sk_buff *skb, struct nf_hook_state *state, void *table) {{}} /* RHEL 9.2 */
        void skb_split(struct sk_buff *skb, int length, struct sk_buff *other) {{}}
        void skb_gro_receive(struct sk_buff *skb) {{}}
        void raw_rcv(struct socket *socket, struct sk_buff *skb) {{}}
        void rawv6_rcv(struct sock *sk, struct sk_buff *skb, int more) {{}}
        void inet_sendmsg(struct sock *sk, struct msghdr *message) {{}}
        void inet6_sendmsg(struct socket *socket, struct msghdr *message) {{}}""")
    numbering, signatures = Numbering(False, False, False), Signatures(btf, "vmlinux")

    probes = {f.name: numbering.probe(f) for f in functions_of(btf)}
    assert {name: probe.role for name, probe in probes.items() if probe.role != "PASSIVE"} == {
        "rawv6_rcv": "SOCKET"
    }
    assert (len(probes), probes["ipt_do_table"].position, evidence_at(btf, "ipt_do_table")) == (5, 0, {})
    sites = [signatures.describe(btf.find(name, FUNC)) for name in ("inet_sendmsg", "inet6_sendmsg")]
    assert [site.is_understood for site in sites] == [False, True]


def test_the_arguments_of_two_functions_with_one_name_are_not_trusted(monkeypatch):
    one = discovery.Function("f", "vmlinux", 1, 2, 0, "skb", None, "void", True)
    monkeypatch.setattr(discovery, "find_functions", lambda *_: {("vmlinux", "f"): [Symbol(1, False)]})
    for functions, is_trusted in (([one], True), ([one, one._replace(btf_id=2, position=1)], False)):
        assert [f.is_trusted for f in discovery.locate(functions, None)] == [is_trusted]


@pytest.mark.parametrize(
    ("members", "refusal"),
    [
        ("unsigned len; long mark;", None),
        ("unsigned short len;", "sk_buff.len has 16 bits, not 32"),
        ("unsigned short flag:1, protocol:15;", "sk_buff.protocol has 15 bits"),
    ],
)
def test_a_field_is_never_read_wider_than_it_is(members, refusal):
    own = object_btf(Path(pktrace.__file__).parent / "collect/pktrace.bpf.o")
    kernel = btf_of(f"struct sk_buff {{ {members} }} one;")
    if refusal:
        with pytest.raises(CannotTrace, match=refusal):
            layout.require_widths(kernel, own)
    else:
        assert layout.require_widths(kernel, own) is None


@pytest.mark.parametrize(
    ("between", "fragment", "is_known"),
    [
        ("", "long netmem; int len, offset;", True),
        ("", "void *bv_page; int bv_len, bv_offset;", True),
        ("", "long netmem; int offset, len;", False),
        ("long reserved;", "long netmem; int len, offset;", False),
    ],
)
def test_page_fragments_are_read_only_in_a_known_place_and_form(between, fragment, is_known):
    source = (
        f"struct skb_shared_info {{ void *destructor_arg; {between} struct {{ {fragment} }} frags[17]; }} a;"
    )
    assert layout.has_known_fragments(btf_of(source)) == is_known


def test_a_qdiscs_reason_has_the_name_that_this_kernel_gives_it():
    source = f"{SKB} struct tc_skb_cb {{ int drop_reason; }} a; struct sk_buff b;"
    named = btf_of(f"{source} enum qdisc_drop_reason {{ QDISC_DROP_CONGESTED = 9 }} c;")

    assert evidence_at(named, DROP)["qdisc_reason"].field.names == {"QDISC_DROP_CONGESTED": 9}
    assert "qdisc_reason" not in evidence_at(btf_of(source), DROP)


def test_the_named_arguments_of_a_variadic_function_are_evidence():
    data = compile_to_btf(f"""{SKB} struct nf_conn {{ long status; }} a; enum action {{ NFCT_TCP_IGNORE }};
        void nf_tcp_log_invalid(struct sk_buff *skb, struct nf_conn *ct, enum action ret, const char *fmt,
                                long rest) {{}}""")
    # A BPF compiler defines no variadic function. In BTF, `...` is a last parameter of zeros.
    parameters = Btf(data)[Btf(data).find("nf_tcp_log_invalid", FUNC).size_or_type].extra
    btf = Btf(data.replace(parameters.tobytes(), parameters[:-2].tobytes() + bytes(8)))

    assert [function.slots for function in functions_of(btf)] == [4]
    assert {name: each.root for name, each in evidence_at(btf, "nf_tcp_log_invalid").items()} == {
        "nat": 1,
        "action": 2,
        "check": 3,
    }


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("nf_ct_l4proto_log_invalid", "sequence numbers"),
        ("nf_ct_l4proto_log_invalid nf_l4proto_log_invalid", "sequence numbers"),
        ("nf_l4proto_log_invalid", "checksum"),
    ],
)
def test_without_evidence_a_segment_out_of_the_window_is_not_blamed_on_its_checksum(path, why):
    case = SimpleNamespace(functions=path.split(), headers=builders.headers(), last=lambda *_: None)
    said = conntrack.why_invalid(case, 0)
    assert why in said and ("checksum" in said) == (why == "checksum")


FEATURES = """enum bpf_func_id { BPF_FUNC_loop, BPF_FUNC_get_func_arg, BPF_FUNC_get_func_ret,
    BPF_FUNC_get_attach_cookie, BPF_FUNC_kallsyms_lookup_name } a;
enum skb_drop_reason { NOT_SPECIFIED } b; void bpf_loop(void) {}"""


def boot(monkeypatch, folder, release, source):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release, machine="x86_64"))
    monkeypatch.setattr(host, "BTF_FOLDER", str(folder))
    if source:
        (folder / "vmlinux").write_bytes(compile_to_btf(source))


def test_an_old_version_with_the_features_will_do(monkeypatch, tmp_path):
    boot(monkeypatch, tmp_path, "5.14.0-284.el9", FEATURES)
    assert host.require_kernel().find("bpf_loop", FUNC)


@pytest.mark.parametrize(
    ("gone", "lacks"),
    [("bpf_loop", "bpf_loop"), ("BPF_FUNC_get_func_arg", "bpf_get_func_arg"), ("skb_drop", "drop reasons")],
)
def test_a_new_version_without_them_will_not(monkeypatch, tmp_path, capsys, gone, lacks):
    boot(monkeypatch, tmp_path, "6.6.0", FEATURES.replace(gone, "other"))

    assert main(["doctor"]) == CannotTrace.exit_code
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith("FAILED kernel Linux 6.6.0 is too old") and f"it lacks {lacks}." in said


@pytest.mark.parametrize(
    ("symbol", "words"), [("bpf_loop", "CONFIG_DEBUG_INFO_BTF"), ("schedule", "too old")]
)
def test_without_btf_the_symbols_tell_whether_a_file_of_it_would_help(monkeypatch, tmp_path, symbol, words):
    boot(monkeypatch, tmp_path, "4.15.0", None)
    monkeypatch.setattr(host, "read_text", {"/proc/kallsyms": f"0000000000000000 T {symbol}\n"}.get)
    with pytest.raises(CannotTrace, match=words):
        host.require_kernel()


@pytest.mark.parametrize(("code", "words"), [(524, "cannot make one.*netem"), (errno.EBUSY, "Another tool")])
def test_a_kernel_without_trampolines_is_not_taken_for_another_tool(monkeypatch, code, words):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(bpf, "link_trampoline", refuse)
    templates = SimpleNamespace(load=lambda *_, **__: 3, bearings=lambda _: abi.Bearings(0, 0, 0, 0))
    shared, btf = SimpleNamespace(set_item=lambda *_: None), btf_of(f"void {faults.HOOK}(void) {{}}")
    with pytest.raises(CannotTrace, match=words):
        faults.attach_fault(Fault(first=1), templates, btf, shared, SimpleNamespace(add=None))


@pytest.mark.parametrize("name", ["expr_call_ops_eval", "__nft_match_eval"])
def test_what_only_some_builds_call_for_each_rule_is_left_out_capped_and_hidden(name):
    assert only_tests_rules(name) and runs_for_each_rule(name) and name.lstrip("_") in HELPERS


def test_a_segment_that_waits_for_a_gap_is_not_unread_where_the_kernel_shows_that():
    frame = bytes(LINK / IP(src="10.0.1.2", dst="10.0.2.2") / TCP(flags="A") / b"data")
    inlined, shown = (
        verdict_of(f"ip_rcv tcp_v4_do_rcv tcp_data_queue {more}", frame=frame)
        for more in ("", "tcp_data_queue_ofo")
    )
    assert (shown.cause, shown.unread) == (inlined.cause, False)


def test_dualpi2s_step_is_congestion():
    verdict = verdict_of(
        "__dev_queue_xmit dualpi2_qdisc_enqueue", ("DUALPI2_STEP_DROP", "dualpi2_qdisc_dequeue")
    )
    assert (verdict.cause, verdict.subcause) == ("qdisc", "congestion")


@pytest.mark.parametrize(
    ("layers", "reason", "setting", "other"),
    [
        (IP(src="10.0.1.2") / TCP(), "SOCKET_RCVBUFF", "from net.ipv4.tcp_rmem", "from net.core"),
        (IP(src="10.0.1.2") / UDP(), "SOCKET_RCVBUFF", "from net.core.rmem_default", "from net.ipv4"),
        (IP(src="10.0.1.2") / UDP(), "FRAG_REASM_TIMEOUT", "net.ipv4.ipfrag_time", "ip6frag"),
        (IPv6(src="::1") / UDP(), "FRAG_REASM_TIMEOUT", "net.ipv6.ip6frag_time", "ipfrag"),
    ],
)
def test_the_setting_that_is_named_is_the_one_that_counts(layers, reason, setting, other):
    verdict = verdict_of("ip_rcv", (reason, "somewhere"), frame=bytes(LINK / layers))
    said = f"{verdict.explanation} {verdict.check}"
    assert setting in said and other not in said


@pytest.mark.parametrize(
    ("files", "check"),
    [
        ("SELINUX", "dmesg"),
        ("AUDITD_PID SELINUX", "ausearch -m avc"),
        ("AUDITD_PID", "/var/log/audit/audit.log"),
    ],
)
def test_denials_are_sought_where_they_are_logged(monkeypatch, tmp_path, files, check):
    monkeypatch.setattr(security.roots, "views", lambda path: [path])
    for name in ("AUDITD_PID", "SELINUX"):
        monkeypatch.setattr(security, name, str(tmp_path / name))
    for name in files.split():
        (tmp_path / name).touch()
    answers = {(security.audited_module,): security.audited_module.ask()}

    verdict = verdict_of(
        "nf_hook_slow selinux_ip_forward", ("NETFILTER_DROP", "nf_hook_slow"), answers=answers
    )
    assert verdict.subcause == "security-module" and check in verdict.check


@pytest.mark.parametrize(
    ("label", "is_confined"),
    [
        ("unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023", False),
        ("system_u:system_r:unconfined_service_t:s0", False),
        ("unconfined_u:system_r:httpd_t:s0", True),
        ("unconfined", False),
        ("firefox (unconfined)", False),
        ("/usr/sbin/named (enforce)", True),
    ],
)
def test_who_is_confined(label, is_confined):
    assert security.confines(label) == is_confined
