"""The text of --help and --help-all."""

from __future__ import annotations

import textwrap

from pktrace.cli.options import COMMANDS, GROUPS, Option

_WIDTH, _COLUMN = 80, 30
_REFUSED_BY_FAULT = ("keep_ssh", "conntrack", "inner", "sample", "best_effort")

SHORT = """\
pktrace shows where each packet went in the kernel, what became of it, and why.

  pktrace why db.example:5432                try it, and say what is wrong
  pktrace 'tcp port 80'                      each packet's path and fate
  pktrace --drops                            only drops, each with its cause
  pktrace 'UDP(dport=53)' -- dig a.test      a scapy-style filter; one command
  pktrace icmp --ssh node1 -w ping.pktrace   trace there, keep a recording here
  pktrace report ping.pktrace --stats        any output later, without root
  pktrace icmp --expect delivered -- ./test  assert on the trace in CI

Usage: pktrace [OPTIONS] [FILTER] [-- COMMAND ...]
   pktrace why|doctor|functions|probe|fault|watch|report|diff|kmod|completion

  -f, --filter EXPR     pcap syntax or a scapy-style expression, as FILTER is
  -i DEV                only on this device, in any namespace; -i any is all
  -v                    one line per hop; --returns adds return values
  --json                JSON lines; also --stats, --pcapng FILE, --html FILE
  -c, --count N         stop after N packets; also --duration SECONDS
  -w, --write FILE      keep a recording
  --expect EXPECTATION  delivered, dropped[:REASON], no-drops, no-findings, ...
  --ssh HOST            trace there, show here; may be repeated

pktrace --help-all lists every option. pktrace doctor checks this host."""

KUBE = """\
Traces on a cluster's nodes, from a short-lived privileged pod on each.

  kubectl pktrace --pod shop/web 'tcp port 80'     a pod's packets, on its node
  kubectl pktrace -n shop --pod web --node node2   and on another node too
  kubectl pktrace --node node1 --drops -w FILE     all of a node's drops

Usage: kubectl pktrace [OPTIONS] [FILTER] [-- COMMAND ...]    or pktrace --kube

  --pod [NAMESPACE/]NAME  only this pod's packets, and trace on its node
  --node NAME             trace on this node; may be repeated
  --image REF             pktrace's image in your registry; or PKTRACE_IMAGE
  -n, --namespace NAME    where pktrace's pods run, and a --pod NAME is
  --context NAME          as for kubectl; also --kubeconfig FILE

pktrace --help has the options for any trace. The COMMAND runs here."""

REPORT = """\
Shows a recording in any form, as the live run would have. It needs no root.

  pktrace report night.pktrace --drops
  pktrace report night.pktrace 'udp port 53' -v
  pktrace report night.pktrace --since 03:00 --until 03:10
  pktrace report night.pktrace --packet 4711
  pktrace report night.pktrace --stats --html night.html

Usage: pktrace report FILE [OPTIONS] [FILTER]      FILE may be - for stdin"""

WHY = """\
Tries to reach a target as a client would, or runs a command, and says what is
wrong. Where the fault lies beyond this host, it goes on to ask the path.

  pktrace why db.example:5432            the name, and the connection
  pktrace why https://shop.example/cart  also TLS, and one request
  pktrace why 10.0.2.2 --netns client    a ping, from that namespace
  pktrace why -- git fetch               only that command's conversations

A target takes 15 s at most, or --duration. It exits with 0 if that worked, and
with 1 if not. A command passes its own exit code on.

Usage: pktrace why HOST[:PORT]|URL [OPTIONS]
       pktrace why [OPTIONS] -- COMMAND ..."""

PROBE = """\
Sends one packet, written as in scapy, and traces it and its answer. Needs root.

  pktrace probe 'IP(dst="10.0.2.2")/TCP(dport=80)' --netns client
  pktrace probe 'ARP(pdst="10.0.1.1")' --dev eth0 --expect delivered
  pktrace probe 'IP(src="10.0.1.2", dst="10.0.2.2")/ICMP()' --inject eth0

Usage: pktrace probe PACKET [OPTIONS]"""

FAULT = """\
Drops matching IP packets as they reach a socket of this host, and traces.
Forwarded packets reach none, and unix and netlink messages are never touched.
It ends with the command or the duration, one of which it needs.

  pktrace fault 'udp src port 53' --drop 1 -- ./test
  pktrace fault 'tcp port 8080' --drop 20% --seed 7 --duration 60

Usage: pktrace fault FILTER --drop N|P% [OPTIONS] [-- COMMAND ...]"""

_EXIT_CODES = """\
Exit codes
  0  traced; every expectation held    3  this host cannot trace
  1  an expectation failed             4  undecided: packets may be missing
  2  bad usage, filter or input file   5  the trace broke off
  A command that fails passes its own exit code on."""


def full(command: str = "trace") -> str:
    if command != "trace":
        return "\n\n".join(
            [{"report": REPORT, "probe": PROBE, "fault": FAULT, "why": WHY}[command], *_groups(command)]
        )
    introduction = "\n\n".join(SHORT.split("\n\n")[:3])
    commands = "\n".join(["Commands", *(f"  {name:12}{text}" for name, text in COMMANDS.items())])
    return "\n\n".join([introduction, commands, *_groups(command), _EXIT_CODES])


def _is_listed(option: Option, command: str) -> bool:
    return option.is_of(command) and not (command == "fault" and option.attribute in _REFUSED_BY_FAULT)


def _groups(command: str) -> list[str]:
    shown = {
        title: [option for option in group if _is_listed(option, command)] for title, group in GROUPS.items()
    }
    return ["\n".join([title, *map(_entry, group)]) for title, group in shown.items() if group]


def _entry(option: Option) -> str:
    name = f"  {', '.join(option.flags)} {option.value_name or ''}".rstrip()
    text = option.help + (f": {', '.join(option.choices)}" if option.choices else "")
    if option.default and option.value_name:
        text += f" (default {option.default})"
    indent = " " * _COLUMN
    lines = textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return name + (lines[len(name) :] if len(name) < _COLUMN - 1 else "\n" + lines)
