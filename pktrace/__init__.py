"""Shows where each packet went in the Linux kernel, what became of it, and why.

The names in `__all__` are the API. Every module below this one is internal.
"""

# The command line and the shipped collector run this file too, so it imports nothing, not even typing.
TYPE_CHECKING = False

__all__ = [
    "Call",
    "CannotTrace",
    "Conversation",
    "Finding",
    "Flow",
    "Hop",
    "Invocation",
    "Packet",
    "PktraceError",
    "Trace",
    "TraceBroke",
    "UsageError",
    "Verdict",
    "fault",
    "read",
    "trace",
]

if TYPE_CHECKING:
    from pktrace.api.opening import fault, read, trace
    from pktrace.api.view import Trace
    from pktrace.errors import CannotTrace, PktraceError, TraceBroke, UsageError
    from pktrace.model import Call, Conversation, Finding, Flow, Hop, Invocation, Packet, Verdict
else:
    _HOMES = {
        "api.opening": ("fault", "read", "trace"),
        "api.view": ("Trace",),
        "errors": ("CannotTrace", "PktraceError", "TraceBroke", "UsageError"),
        "model": ("Call", "Conversation", "Finding", "Flow", "Hop", "Invocation", "Packet", "Verdict"),
    }

    def __getattr__(name):
        from importlib import import_module

        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return list(__all__)
