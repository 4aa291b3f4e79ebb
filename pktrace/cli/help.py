"""The text of --help and --help-all."""

from __future__ import annotations

import textwrap

from pktrace.cli.options import COMMANDS, GROUPS, Option

_WIDTH, _COLUMN = 80, 30

SHORT = """\
pktrace shows where each packet went in the kernel, what became of it, and why.

Find out why something cannot be reached
  pktrace why db.example:5432       try a host, a port or a URL
  pktrace why -- git fetch          or run the command that fails
See where packets go
  pktrace 'tcp port 80'             tcpdump's filters; Ctrl-C ends it
See only what is wrong
  pktrace --brief 'host 10.0.2.2'   a summary of drops, resets, delays
  pktrace --drops                   each dropped packet, and why
Catch a fault that comes and goes
  sudo pktrace watch --keep DIR     cheap enough to leave running
Record now, and read it later
  pktrace icmp -w ping.pktrace      with --ssh HOST, on another host
  pktrace report ping.pktrace       needs no root

Usage: pktrace [OPTIONS] [FILTER] [-- COMMAND ...]

  -i DEV  one device     -c N  stop after N packets     --duration SECONDS
  -v      more detail    --json                         --expect no-findings

pktrace --help-all lists every command and option. If pktrace does not start,
run sudo pktrace doctor."""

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

# What each command of the table does, with examples and its usage.
INTRODUCTIONS = {
    "trace": "\n\n".join(SHORT.split("\n\n")[:3]),
    "report": REPORT,
    "probe": PROBE,
    "fault": FAULT,
    "why": WHY,
}

EXIT_CODES = """\
Exit codes
  0  traced; every expectation held    3  this host cannot trace
  1  an expectation failed             4  undecided: packets may be missing
  2  bad usage, filter or input file   5  the trace broke off
  A command that fails passes its own exit code on."""


def full(command: str = "trace") -> str:
    if command != "trace":
        return "\n\n".join([INTRODUCTIONS[command], *_groups(command)])
    commands = "\n".join(["Commands", *(f"  {name:12}{text}" for name, text in COMMANDS.items())])
    return "\n\n".join([INTRODUCTIONS[command], commands, *_groups(command), EXIT_CODES])


def _groups(command: str) -> list[str]:
    shown = {
        title: [option for option in group if option.is_listed_for(command)]
        for title, group in GROUPS.items()
    }
    return ["\n".join([title, *map(_entry, group)]) for title, group in shown.items() if group]


def _entry(option: Option) -> str:
    name = f"  {', '.join(option.flags)} {option.value_name or ''}".rstrip()
    indent = " " * _COLUMN
    lines = textwrap.fill(
        option.explanation, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return name + (lines[len(name) :] if len(name) < _COLUMN - 1 else "\n" + lines)
