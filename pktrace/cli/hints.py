"""What to try when a trace shows nothing."""

from __future__ import annotations

from argparse import Namespace

from pktrace.model import WATCH, Header, Summary


def nothing_matched(options: Namespace, header: Header, summary: Summary) -> str:
    if options.subcommand == "probe":
        return "The probe was sent but not seen. Try --exhaustive, and run pktrace doctor."
    if summary.conclusion.scope:
        what = "drop" if options.drops or header.drops_only else "packet"
        return f"No {what} matched {summary.conclusion.scope}."
    if header.backend == WATCH and not summary.conclusion.findings:
        return "The filter leaves out the fault that the recording has."
    if header.backend == WATCH:
        return "A socket that failed is kept without its packets."
    if summary.unsampled:
        return "--sample left out every matching packet. Try a smaller number."
    if options.drops or header.drops_only:
        return "No matching packet was dropped. Without --drops, the others are shown too."
    if header.is_capture:
        return "No packet in the capture matched."
    if options.subcommand == "report":
        return (
            "No packet in the recording matched. A filter sees each packet's headers as they were recorded."
        )
    if options.pid:
        return "That process and its descendants had no packets. What a daemon sends for it is not its own."
    advice = []
    if not options.command:
        advice.append("send the traffic once tracing is on, or let pktrace run it: pktrace FILTER -- COMMAND")
    elif summary.command_exit:
        advice.append("read the command's error: it may have failed before it sent anything")
    if header.filter:
        advice.append("see how the filter is understood: --explain-filter")
        if not options.inner:
            advice.append("if the packets are inside a tunnel: --inner")
        if not options.conntrack:
            advice.append("if NAT has changed their addresses: --conntrack")
        advice.append("a wider filter, or none")
    else:
        advice.append("check that the traffic passes this host's kernel: pktrace doctor")
    return "\n  - ".join(["No packet matched. Things to try:", *advice])
