package main

import (
	"time"

	"golang.org/x/sys/unix"
)

// cpuTime reads a process's own clock, which counts nanoseconds and all its threads. Linux only.
func cpuTime(pid int) time.Duration {
	// The id that clock_getcpuclockid(3) would give.
	clock := int32(^pid<<3 | 2)
	var spent unix.Timespec
	must(unix.ClockGettime(clock, &spent))
	return time.Duration(spent.Nano())
}

// awaitIdle returns once the process uses under a twentieth of a core, or after two seconds.
func awaitIdle(pid int) {
	const window = 50 * time.Millisecond
	for range 2 * time.Second / window {
		before := cpuTime(pid)
		time.Sleep(window)
		if cpuTime(pid)-before < window/20 {
			return
		}
	}
}
