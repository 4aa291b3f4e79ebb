"""A TLS handshake that one end broke off with a fatal alert. One that is encrypted cannot be seen."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Symptom, verdicts
from pktrace.findings.detectors.drops import AFTERMATH
from pktrace.findings.detectors.resets import RESET
from pktrace.findings.evidence import afterwards
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.state import Protocol
from pktrace.packets.codes import TLS_ALERT, name_of
from pktrace.subsystems.transport import sockets, tcp

ALERT = Symptom(
    "tls-alert",
    "TLS with {subjects} failed: the {end} ended the handshake with the alert {alert}",
    "It came from {party}. {meaning}",
    apart_by="party",
)

_IN_COMMON = "Compare the cipher suites, curves and signature algorithms that the two allow."
_MALFORMED = "It could not make sense of the {peer}'s message. Look for a proxy that changes the handshake."
_REJECTED = "It did not accept the {peer}'s certificate. Check its chain, its names, its uses and its dates."
_NO_CERTIFICATE = "It wants a certificate, and the {peer} sent none."
_MEANINGS = {
    "protocol_version": "The two have no version of TLS in common. Compare the lowest and the highest that "
    "each allows.",
    "handshake_failure": f"It found nothing to agree on. {_IN_COMMON} A server also says so if it has no "
    "certificate for the name asked for, or wants one from the client.",
    "insufficient_security": f"All that the {{peer}} offers is too weak for it. {_IN_COMMON}",
    "inappropriate_fallback": "The client tried again with an older version. Find out why its first "
    "attempt failed.",
    "unknown_ca": "It does not trust who signed the {peer}'s certificate. Check its trusted authorities, and "
    "that the {peer} sends the intermediate certificates.",
    "certificate_expired": "By its clock, the {peer}'s certificate has expired or is not valid yet. Check "
    "the dates, and the clock.",
    "certificate_revoked": "The {peer}'s certificate has been revoked, and must be replaced.",
    "unrecognized_name": "It serves no such name. Check the name that the client sends (SNI): one that "
    "connects to an address sends none.",
    "no_application_protocol": "The two have no application protocol in common. Compare their lists for "
    "ALPN, such as h2 and http/1.1.",
    "unknown_psk_identity": "It has no pre-shared key of the identity that the {peer} gave.",
    "access_denied": "Its access rules do not admit the {peer}.",
    "internal_error": "It failed for a reason of its own, such as having no certificate for the name asked "
    "for. See its log.",
    **dict.fromkeys(("bad_certificate", "unsupported_certificate", "certificate_unknown"), _REJECTED),
    **dict.fromkeys(("no_certificate", "certificate_required"), _NO_CERTIFICATE),
    **dict.fromkeys(("unexpected_message", "record_overflow", "decode_error"), _MALFORMED),
}


@detects(Protocol.TCP)
def in_either_direction(case: FlowCase) -> Iterator[Observation]:
    """The other end may answer it with one of its own."""
    alerts = [
        (packet, packet.code, sender)
        for sender, _ in case.directions
        for packet in sender.codes
        if packet.code and packet.code.kind == TLS_ALERT
    ]
    if not alerts:
        return
    packet, code, sender = min(alerts, key=lambda each: each[0].time_ns)
    end, peer = ("client", "server") if sender is case.client else ("server", "client")
    party = case.party(sender)
    meaning = _MEANINGS.get(name := name_of(code), "See its log.").format(peer=peer)
    found = case.observe(ALERT, packet, party.netns, end=end, party=party, alert=name, meaning=meaning)
    found.kind = found.kind._replace(subcause=name.replace("_", "-"))
    yield found


ALERT.explains(RESET | AFTERMATH | verdicts(tcp.NO_CONNECTION, sockets.CLOSED), afterwards)
