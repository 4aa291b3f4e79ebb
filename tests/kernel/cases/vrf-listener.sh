# The SYN comes in on a device of a VRF; the daemon listens on 0.0.0.0 in the default VRF.
FILTER='tcp port 179'
setup() {
  ip -n server -batch - <<END
link add blue type vrf table 10
link set blue up
link set eth0 master blue
route add default via 10.0.2.1 table 10
END
  serve server tcp 179 TCP-LISTEN:179 SYSTEM:'echo ok'
}
traffic() { fetch 10.0.2.2:179; }
