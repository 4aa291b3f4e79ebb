"""Failures that end a run with a message instead of a traceback.

Every message says what failed, why, and what to do.
"""


class PktraceError(Exception):
    """The base of pktrace's errors. `exit_code` is what the command line exits with."""

    exit_code = 5


class UsageError(PktraceError):
    """A bad option, filter or input file."""

    exit_code = 2


class CannotTrace(PktraceError):
    """This host cannot trace."""

    exit_code = 3
    ONE_FILE = "Or run pktrace's one file on that host: it carries its own Python and libraries."
    INSTEAD = "For the findings that headers alone give: tcpdump -i any -U -w - | pktrace report -"


class TraceBroke(PktraceError):
    """The trace broke off: a full disk, a lost link, an internal error."""

    exit_code = 5
