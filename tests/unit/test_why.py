"""The target of `pktrace why`, and its attempt against servers on loopback."""

import io
import json
import socket
import ssl
import subprocess
import threading

import pytest

from pktrace.cli.main import main
from pktrace.errors import UsageError
from pktrace.model import Conclusion
from pktrace.why.attempt import Step, _Attempt
from pktrace.why.conclusions import with_attempt
from pktrace.why.target import Target, parse_target
from pktrace.why.telling import step_text
from tests.unit.builders import controls, program


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("db.example", Target("db.example")),
        (" DB.example:5432\r\n", Target("db.example", 5432)),
        ("fd00::2", Target("fd00::2")),
        ("[fd00::2]:5432", Target("fd00::2", 5432)),
        ("bücher.example:80", Target("xn--bcher-kva.example", 80)),
        ("HTTPS://me:secret@a.example", Target("a.example", 443, "/", True)),
        ("http://a.example:8080/a b?c=ä#d", Target("a.example", 8080, "/a%20b?c=%C3%A4")),
        ("postgres://me@db.example:6432/shop", Target("db.example", 6432)),
    ],
)
def test_a_target_is_read_as_people_type_it(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize(
    "text",
    ["", ":80", "a:http", "a:0", "a:65536", "a b:1", "[::1", "a.example/x", "odd://a", "a..b", "a\x1b:1"],
)
def test_a_bad_target_is_refused(text):
    with pytest.raises(UsageError):
        parse_target(text)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((line, "one target or a command") for line in ("why", "why a b", "why a -- true")),
        ("why --netns x -- true", "ip netns exec"),
        ("why a --drops", "cannot take --drops"),
        ("why a --ssh b", "cannot take --ssh"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_sent(line, words, capfd):
    assert main(line.split()) == 2
    assert words in capfd.readouterr().err


def attempt(reply, scheme="http", seconds=30, context=None):
    """`reply` is what the server sends before it closes; with None it says nothing."""
    out, is_over = io.StringIO(), threading.Event()

    def serve():
        peer = door.accept()[0]
        try:
            peer = context.wrap_socket(peer, server_side=True) if context else peer
            peer.recv(9999)
            is_over.wait() if reply is None else peer.sendall(reply)
        except OSError:
            pass
        peer.close()

    with socket.create_server(("127.0.0.1", 0)) as door:
        (thread := threading.Thread(target=serve)).start()
        has_worked = _Attempt(
            parse_target(f"{scheme}://127.0.0.1:{door.getsockname()[1]}/"), seconds, out
        ).run()
        is_over.set()
        thread.join()
    steps = [Step(*json.loads(line)) for line in out.getvalue().splitlines()]
    assert has_worked == steps[-1].ok
    return steps


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", None),
        (b"HTTP/1.1 404 \x1b[2J\r\n\r\n", None),
        (b"HTTP/1.1 302 Found\r\nLocation: http://elsewhere.invalid/\r\n\r\n", None),
        (b"HTTP/1.1 503 Busy\r\n\r\n", "http-status"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok", "closed"),
        (b"SSH-2.0-OpenSSH\r\n", "protocol"),
        (b"", "closed"),
    ],
)
def test_a_request_fails_only_for_what_a_client_cannot_use(reply, error):
    connect, request = attempt(reply)

    assert (connect.step, connect.ok, request.step, request.error) == ("connect", True, "request", error)
    assert not controls(step_text(request))


def test_a_server_that_says_nothing_times_out():
    assert attempt(None, seconds=1.5)[-1].error == "timed-out"


def test_a_certificate_is_checked_and_its_failure_is_never_left_without_a_finding(tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    arguments = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run([program("openssl"), *arguments], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"

    refused = attempt(reply, "https", context=context)[-1]
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    trusted = attempt(reply, "https", context=context)

    assert [(each.step, each.ok) for each in trusted] == [("connect", True), ("tls", True), ("request", True)]
    [finding] = with_attempt(Conclusion(), refused, None, "node1", 1).findings
    assert (finding.cause, finding.subcause) == (
        "attempt-failed",
        "tls",
    ) and "self-signed" in finding.headline
