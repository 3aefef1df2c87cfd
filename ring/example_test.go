package ring_test

import (
	"fmt"
	"log"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/ring"
)

// One thread waits for a read and a timer at once.
func Example() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r, err := ring.New(ring.Options{})
	if err != nil {
		log.Fatal(err) // says why io_uring is refused, and the remedy
	}
	defer r.Close() //nolint:errcheck // nothing is in flight by then

	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		log.Fatal(err)
	}
	defer unix.Close(pipe[0]) //nolint:errcheck // a pipe
	defer unix.Close(pipe[1]) //nolint:errcheck // a pipe

	const read, timer, write = 1, 2, 3
	in, out := make([]byte, 16), []byte("hello")
	r.Push(read, ring.Read(pipe[0], in))
	r.Push(timer, ring.Timeout(200*time.Microsecond))
	for left := 3; left > 0; {
		if err := r.Enter(-1, false); err != nil {
			log.Fatal(err)
		}
		for c, ok := r.Next(); ok; c, ok = r.Next() {
			left--
			switch c.Token {
			case timer:
				fmt.Println("timer:", unix.Errno(-c.Result))
				r.Push(write, ring.Write(pipe[1], out))
			case read:
				fmt.Printf("read: %s\n", in[:c.Result])
			}
		}
	}
	runtime.KeepAlive(out)
	// Output:
	// timer: timer expired
	// read: hello
}
