"""The descriptors that keep programs attached. The kernel detaches when they close, however that happens."""

from __future__ import annotations

import contextlib
import os
import resource

MANY = 1 << 16


class Links:
    def __init__(self) -> None:
        self._descriptors: list[int] = []

    def add(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return descriptor

    @staticmethod
    def allow_many() -> None:
        """Root may raise the hard limit too, which is often 4,096."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for limit in (hard, max(hard, MANY)):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def close_in_background(self) -> None:
        """The kernel takes up to a minute to remove single kprobes, in whichever process closes them last."""
        kept = sorted(self._descriptors)
        if not kept:
            return
        released, release = os.pipe()
        try:
            child = os.fork()
        except OSError:
            child = None
        if child == 0:
            if os.fork() == 0:  # nobody has to wait for a grandchild
                os.setsid()
                previous = 0
                for descriptor in sorted([*kept, released]):
                    if previous < descriptor:
                        os.closerange(previous, descriptor)
                    previous = descriptor + 1
                os.closerange(previous, os.sysconf("SC_OPEN_MAX"))
                os.read(released, 1)
            os._exit(0)
        if child:
            os.waitpid(child, 0)
        self.close()
        os.close(release)
        os.close(released)
