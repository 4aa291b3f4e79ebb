"""The names of the numbers that are read from a payload."""

from __future__ import annotations

from enum import IntEnum

from pktrace.model import Code

HTTP_STATUS, TLS_ALERT, DHCP = "http-status", "tls-alert", "dhcp"  # the kinds of Code


class Dhcp(IntEnum):
    DISCOVER = 1
    OFFER = 2
    REQUEST = 3
    DECLINE = 4
    ACK = 5
    NAK = 6
    RELEASE = 7
    INFORM = 8


_ALERTS = {
    0: "close_notify",
    10: "unexpected_message",
    20: "bad_record_mac",
    21: "decryption_failed",
    22: "record_overflow",
    30: "decompression_failure",
    40: "handshake_failure",
    41: "no_certificate",
    42: "bad_certificate",
    43: "unsupported_certificate",
    44: "certificate_revoked",
    45: "certificate_expired",
    46: "certificate_unknown",
    47: "illegal_parameter",
    48: "unknown_ca",
    49: "access_denied",
    50: "decode_error",
    51: "decrypt_error",
    70: "protocol_version",
    71: "insufficient_security",
    80: "internal_error",
    86: "inappropriate_fallback",
    90: "user_canceled",
    100: "no_renegotiation",
    109: "missing_extension",
    110: "unsupported_extension",
    112: "unrecognized_name",
    113: "bad_certificate_status_response",
    115: "unknown_psk_identity",
    116: "certificate_required",
    120: "no_application_protocol",
}
_NAMES = {TLS_ALERT: _ALERTS, DHCP: {each.value: each.name.lower() for each in Dhcp}}
_PROTOCOLS = {HTTP_STATUS: "HTTP", TLS_ALERT: "TLS alert", DHCP: "DHCP"}


def name_of(code: Code) -> str:
    """Its number, if it has no name. A status has none, because Python's change with its version."""
    return _NAMES.get(code.kind, {}).get(code.value) or str(code.value)


def code_text(code: Code) -> str:
    """`HTTP 502`, `TLS alert unknown_ca`, `DHCP offer`"""
    return f"{_PROTOCOLS.get(code.kind, 'code')} {name_of(code)}"
