"""A flood of one kind of drop must not cost another its details."""

import pytest

from tests.kernel.support import tracing

SERVER = "10.0.2.2"
RULE = "udp dport 543 drop"


@pytest.mark.long
@pytest.mark.kernels("7.3")
def test_a_rule_has_its_text_after_a_port_scan(net):
    net.warm_up()
    net.router.nft(f"table inet fw {{ chain f {{ type filter hook forward priority 0; {RULE}; }}; }}")
    scanner = net.client.socket()
    with tracing("udp", "--drops", "--light") as trace:
        with trace.frozen():
            for port in (*range(1000, 4000), 543):
                scanner.sendto(b"", (SERVER, port))
        [blocked] = trace.wait_for(lambda packets: [each for each in packets if each["verdict"]["rule"]], 300)

    assert blocked["verdict"]["rule"]["text"] == RULE
    assert any("faster than the host can be asked" in notice for notice in trace.notices)
