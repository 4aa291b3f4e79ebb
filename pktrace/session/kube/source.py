"""A source made of collectors in pods, with the cluster's names among its records."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pktrace.collect.request import Request
from pktrace.errors import CannotTrace, PktraceError
from pktrace.session.children import Children
from pktrace.session.kube.jobs import Jobs
from pktrace.session.kube.kubectl import Kubectl, refusal_by_rbac
from pktrace.session.kube.listing import Lister, Listing
from pktrace.session.kube.targets import requests_by_node
from pktrace.session.launch import remote_launch
from pktrace.session.source import Progress
from pktrace.stream.framing import Tagged
from pktrace.stream.records import Kind, Message, Names, Order, Record

RELIST_SECONDS = 60.0
_RELIST_SHARE = 0.02  # of the time, so that a large cluster is asked less often
_EXEC_ADVICE = "Check that `kubectl exec` works for pods on that node, and that the image is pktrace's."


class Nodes:
    """What a trace with --kube is of. The constructor finds the nodes, and changes nothing in the cluster."""

    def __init__(
        self,
        kubectl: Kubectl,
        image: str,
        request: Request,
        *,
        nodes: Sequence[str],
        pod: str | None = None,
        container: str | None = None,
    ) -> None:
        self.kubectl, self.image = kubectl, image
        self.namespace = (pod or "").rpartition("/")[0] or None  # of the pod
        self.requests: dict[str, Request] = {}
        # It is raised when the trace starts, where --best-effort and --junit see it.
        self.refusal: CannotTrace | None = None
        try:
            self.requests = requests_by_node(kubectl, request, nodes, pod, container)
        except CannotTrace as error:
            self.refusal = error

    def __len__(self) -> int:
        return len(self.requests) or 1


class Pods:
    """Has the methods of Children. `request` is the session's, which may ask for more than the nodes' do."""

    def __init__(self, nodes: Nodes, request: Request, progress: Progress) -> None:
        self._nodes, self._request, self._progress = nodes, request, progress
        self._lister = Lister(nodes.kubectl, nodes.namespace)
        self._stack = contextlib.ExitStack()
        self._known = Listing({}, {})
        self._news: deque[Listing] = deque()
        self._listed, self._ended = threading.Event(), threading.Event()

    def __enter__(self) -> Pods:
        nodes = self._nodes
        if nodes.refusal:
            raise nodes.refusal
        with contextlib.ExitStack() as stack:
            jobs = Jobs(nodes.kubectl, nodes.image, list(nodes.requests), self._progress)
            stack.callback(jobs.delete)
            stack.callback(self._ended.set)
            threading.Thread(target=self._keep_listing, daemon=True).start()
            launches = [
                remote_launch(host)._replace(request=self._request_for(host.label, jobs), advice=_EXEC_ADVICE)
                for host in jobs.start()
            ]
            if self._request.fault:  # it drops as soon as its collector has started
                self._await_listing()
            try:
                self._children = stack.enter_context(Children(self._request, launches, self._progress))
            except CannotTrace as error:
                raise refusal_by_rbac(str(error)) or error from None
            self._await_listing()
            self._stack = stack.pop_all()
        return self

    def _await_listing(self) -> None:
        self._progress("Listing the cluster's pods and services")
        self._listed.wait()

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def stop(self, grace: bool = False) -> None:
        self._children.stop(grace)

    def ask(self, host: int, order: Order) -> None:
        self._children.ask(host, order)

    def release(self, host: int) -> None:
        self._children.release(host)

    def hurry(self, seconds: float) -> None:
        self._children.hurry(seconds)

    def sync(self) -> int:
        return self._children.sync()

    def records(self) -> Iterator[Tagged]:
        """The names are the first host's, and follow its START, which is the first record."""
        records = self._children.records()
        yield next(records)
        if self._lister.notice:
            yield 0, Record.of(Kind.NOTICE, Message(self._lister.notice))
        kinds = set()
        for tagged in records:
            if self._news:
                yield from self._changes(self._news.popleft())
            kinds.add(tagged[1].kind)
            yield tagged
        self._stack.close()
        # Pods may have come since, such as those of the traced command. After an error nobody may answer.
        if Kind.EVENTS in kinds and Kind.ERROR not in kinds:
            yield from self._changes(self._lister.again())

    def _request_for(self, node: str, jobs: Jobs) -> Request:
        its = self._nodes.requests[node]
        return replace(
            self._request,
            filter=its.filter,
            filter_text=its.filter_text,
            host_name=node,
            lifeline=jobs.lifeline(node),
            fellow_streams=0 if its.keep_ssh else len(self._nodes),
        )

    def _keep_listing(self) -> None:
        ask, pause = self._lister.first, 0.0
        try:
            while not self._ended.wait(pause):
                started = time.monotonic()
                with contextlib.suppress(PktraceError):
                    self._news.append(ask())
                self._listed.set()
                ask = self._lister.again
                pause = max(RELIST_SECONDS, (time.monotonic() - started) / _RELIST_SHARE)
        finally:
            self._listed.set()

    def _changes(self, listing: Listing) -> Iterator[Tagged]:
        known = self._known
        owners = {key: each for key, each in listing.owners.items() if known.owners.get(key) != each}
        services = {key: each for key, each in listing.services.items() if known.services.get(key) != each}
        known.owners.update(owners)
        known.services.update(services)
        if owners or services:
            yield 0, Record.of(Kind.NAMES, Names(owners=owners, services=services))
