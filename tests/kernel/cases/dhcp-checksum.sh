# A virtual machine's tap offloads checksums, so the host's DHCP offers reach it with theirs unfinished. Its client
# checks the sum, discards every offer and asks again. Nothing is dropped on the host.
FILTER='port 67 or port 68'
ONE_HOST=no  # its client is a virtual machine on router
setup() {
  modprobe tun
  ip -n router -batch - <<END
link add virbr0 up type bridge
address add 192.168.122.1/24 dev virbr0
tuntap add vnet0 mode tap vnet_hdr
link set vnet0 master virbr0 up
END
  ip netns exec router dnsmasq -d -C /dev/null -p0 -5 -9 -i virbr0 -F 192.168.122.10,192.168.122.99 &
  wait_until is_bound router udp 67
}
traffic() {
  ip netns exec router timeout 60 python3 -ISc '
import fcntl, os, select, struct, subprocess, time
def checksum(data):
    return -int.from_bytes(data + bytes(len(data) % 2), "big") % 0xFFFF
def send(options):
    mac = bytes.fromhex("525400000001")
    message = struct.pack("!4BIHH16x6s202x", 1, 1, 6, 0, 7, 0, 0x8000, mac) + bytes.fromhex(f"63825363{options}ff")
    header = lambda check: struct.pack("!BBHIBBHII", 0x45, 0, 328, 0, 64, 17, check, 0, 0xFFFFFFFF)
    datagram = struct.pack("!4H", 68, 67, 308, 0) + message.ljust(300, b"\0")
    os.write(tap, bytes(10) + b"\xff" * 6 + mac + b"\x08\0" + header(checksum(header(0))) + datagram)
def receive():
    end = time.time() + 2
    while select.select([tap], [], [], max(0, end - time.time()))[0]:
        ip = os.read(tap, 2000)[24:]
        if ip[0] == 0x45 and ip[9] == 17 and ip[22:24] == b"\0\x44" and not checksum(ip[12:20] + b"\0\x11" + ip[24:26] + ip[20:]):
            return ip[28:]
tap = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH22x", b"vnet0", 0x5002))  # TUNSETIFF: a tap with the offload header
fcntl.ioctl(tap, 0x400454D0, 1)  # TUNSETOFFLOAD: checksums
while b"state UP" not in subprocess.check_output(["ip", "link", "show", "virbr0"]):
    time.sleep(0.1)
for _ in range(3):
    send("350101")
    if offer := receive():
        send(f"350103 3204{offer[16:20].hex()} 3604c0a87a01")
        raise SystemExit(not receive())
raise SystemExit(1)'
}
cure() { ip netns exec router iptables -t mangle -A POSTROUTING -o virbr0 -p udp --dport 68 -j CHECKSUM --checksum-fill; }
