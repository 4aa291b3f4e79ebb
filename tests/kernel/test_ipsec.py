"""Packets that fail one of IPsec's checks."""

import contextlib
from pathlib import Path

import pytest

MODULES = "esp4 xfrm_user xfrm_interface"
CLIENT, SERVER = "10.0.1.2", "10.0.2.2"
ENDS = f"src {CLIENT} dst {SERVER}"


def state(spi=0x1234, key="ab", more=""):
    cipher = f"aead 'rfc4106(gcm(aes))' 0x{key * 20} 128"
    return f"ip xfrm state add {ENDS} proto esp spi {spi} mode tunnel {cipher} {more}\n"


def policy(direction, more=""):
    return f"ip xfrm policy add {ENDS} dir {direction} tmpl {ENDS} proto esp mode tunnel {more}\n"


def said(scene, cause, netns):
    verdict = scene.dropped(cause, netns)["verdict"]
    return verdict["subcause"], verdict["explanation"]


def rarely(*values, on):
    return pytest.param(*values, marks=pytest.mark.quick_on(on), id=values[2])


@pytest.mark.parametrize(
    ("server", "cause", "subcause", "words", "counter"),
    [
        pytest.param(state(0x99) + policy("in"), "ipsec", "unknown-spi", "0x1234", "NoStates", id="spi"),
        pytest.param(
            state(key="cd") + policy("in"), "ipsec", "integrity", "0x1234", "StateProtoError", id="key"
        ),
        pytest.param(state(), "ipsec-policy", "no-policy", "dir in", "NoPols", id="policy"),
        rarely(
            state() + policy("in", "reqid 7"),
            "ipsec-policy",
            "template-mismatch",
            f"{SERVER}/32",
            "TmplMismatch",
            on="6.12",
        ),
        rarely(
            state(more="encap espinudp 4500 4500 0.0.0.0"),
            "ipsec",
            "encapsulation",
            "without UDP",
            "StateMismatch",
            on="7.3",
        ),
        rarely(state(more="limit byte-hard 0"), "ipsec", "expired", "hard limit", "StateExpired", on="6.1"),
        rarely(
            state(more="replay-window 32 replay-seq 500"),
            "ipsec",
            "replay",
            "Number 1 ",
            "StateSeqError",
            on="7.3",
        ),
        rarely(
            state() + f"ip xfrm policy add {ENDS} dir in action block",
            "ipsec-policy",
            "blocked",
            "dir in",
            "PolBlock",
            on="6.1",
        ),
    ],
)
def test_a_receiver_whose_settings_differ(net, scene, server, cause, subcause, words, counter):
    net.client.run(state() + policy("out"))
    net.server.run(server)
    net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port)

    found, explanation = said(scene, cause, "server")
    if cause == "ipsec" and not Path("/proc/self/loginuid").exists():  # a kernel without CONFIG_AUDIT
        subcause, words = None, "cannot tell more without xfrm_audit_state_"
    assert (found, words in explanation) == (subcause, True), explanation
    assert net.server.run(f"grep -w XfrmIn{counter} /proc/net/xfrm_stat").split()[1] == "1"


def test_a_packet_in_the_clear_where_ipsec_is_demanded(net, scene):
    net.server.run(policy("in"))
    net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port)
    assert said(scene, "ipsec-policy", "server")[0] == "unprotected"


def test_a_sender_whose_tunnel_is_not_up(net, scene):
    net.client.run(policy("out"))
    net.client.send(SERVER, scene.port)
    assert said(scene, "ipsec-policy", "client")[0] == "no-state"


@pytest.mark.quick_on("6.12")
def test_a_gateway_whose_tunnel_is_not_up(net, scene):
    net.router.run(f"ip xfrm policy add {ENDS} dir out tmpl src 10.0.2.1 dst {SERVER} proto esp mode tunnel")
    net.client.send(SERVER, scene.port)
    assert said(scene, "ipsec-policy", "router")[0] == "no-state"


@pytest.mark.quick_on("6.12")
def test_a_senders_state_that_has_expired(net, scene):
    net.client.run(state(more="limit byte-hard 0") + policy("out"))
    with contextlib.suppress(OSError):
        net.client.send(SERVER, scene.port)
    assert said(scene, "ipsec", "client")[0] == "expired"


@pytest.mark.quick_on("7.3")
def test_an_interface_without_a_policy(net, scene):
    net.client.run("ip link add ipsec0 up type xfrm dev eth0 if_id 7; ip route add 10.0.2.0/24 dev ipsec0")
    net.client.send(SERVER, scene.port)
    assert said(scene, "ipsec", "client")[0] == "interface"


def test_a_policy_that_blocks_forwarding_over_ipv6(net, scene):
    net.router.run("ip xfrm policy add dst fd00:2::2 dir fwd action block")
    net.client.send("fd00:2::2", scene.port)

    assert scene.dropped("ipsec-policy", "router")["verdict"]["subcause"] == "blocked"
