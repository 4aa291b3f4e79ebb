"""Creates the files that pktrace writes, safely also as root in a shared folder."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from pktrace.errors import UsageError


def create_file(path: str, *, private: bool = False) -> int:
    """Opens `path` for writing from its start, and returns the descriptor. `-` is standard output.

    pktrace often runs as root in directories that others can write to, so it follows no link that another
    user made, and it replaces an old file instead of writing through it: whoever owned that file, linked to
    it or holds it open sees nothing of the new one.
    """
    if path == "-":
        return os.dup(1)
    with _refusing_to_write(path):
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _link_flag(path)
        with contextlib.suppress(OSError):  # no old file, a mount point, or a directory that is not ours
            if stat.S_ISREG(os.lstat(path).st_mode):
                os.unlink(path)
                flags |= os.O_EXCL
        descriptor = os.open(path, flags, 0o600 if private else 0o666)
        if private and stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, 0o600)
    return descriptor


def reserve_file(path: str) -> int | None:
    """Raises UsageError if `create_file` would, but leaves a file as it is, and returns None.

    A pipe or a device has no content to lose, so it is opened at once, and its descriptor is returned.
    """
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        return create_file(path)
    with _refusing_to_write(path):
        no_follow = _link_flag(path)
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK | no_follow))
        except FileNotFoundError:
            target = path if no_follow else os.path.realpath(path)
            os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            os.unlink(target)
        except PermissionError as error:
            if not (error.errno == errno.EACCES and no_follow and _can_unlink(path)):
                raise
    return None


def _link_flag(path: str) -> int:
    """O_NOFOLLOW, unless `path` is a link of ours or root's. Refuses another user's link or pipe."""
    try:
        old = os.lstat(path)
    except FileNotFoundError:
        return os.O_NOFOLLOW
    if old.st_uid not in (0, os.geteuid()) and stat.S_IFMT(old.st_mode) not in (stat.S_IFREG, stat.S_IFCHR):
        raise OSError(errno.EPERM, "It is another user's, and not a plain file")
    return 0 if stat.S_ISLNK(old.st_mode) else os.O_NOFOLLOW


def _can_unlink(path: str) -> bool:
    folder = os.path.dirname(path) or "."
    status = os.stat(folder)
    protected = status.st_mode & stat.S_ISVTX and os.geteuid() not in (status.st_uid, os.lstat(path).st_uid)
    return os.access(folder, os.W_OK | os.X_OK) and not protected


@contextlib.contextmanager
def _refusing_to_write(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
