// For test_uprobe.py: it sends from a call whose stack has grown, and so has been moved.
package main

import "net"

//go:noinline
func emit(port int) {
	connection, _ := net.DialUDP("udp", nil, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	connection.Write([]byte("x"))
}

//go:noinline
func grow(depth int) int {
	var filler [1000]int
	if depth > 0 {
		filler[depth] = grow(depth - 1)
	}
	return filler[depth]
}

//go:noinline
func workDeep() {
	grow(100)
	emit(1)
}

//go:noinline
func workCalled() { emit(2) }

//go:noinline
func other() { emit(3) }

var handlers = []func(){workCalled, other}

func main() {
	workDeep()
	for _, handler := range handlers { // one call site for both
		handler()
	}
	emit(4)
}
