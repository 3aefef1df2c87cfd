package loop

import (
	"iter"

	"github.com/gpuring/gpuring/internal/sys/gstate"
)

// Persist calls body until it returns, which it does not if a user's code in it
// calls runtime.Goexit. Every call is on the caller's thread, which must be locked
// by gstate.Lock: a ring and coroutines cannot move to another. After a Goexit,
// Persist does not return either, and the goroutine ends once body has.
//
// An exiting goroutine can go on only inside a deferred call, above all its old
// frames. So later calls run on coroutines, whose stacks end with them.
func Persist(body func()) {
	returned := false
	defer func() {
		if cause := recover(); cause != nil {
			panic(cause) // users' panics are caught in body, so this one is ours
		}
		if !returned && !gstate.Known() {
			Persist(body) // a coroutine would be fatal to a callback that leaves the thread locked
		}
		for !returned {
			returned = onCoroutine(body)
		}
	}()
	body()
	returned = true
}

// Exiting is the panic that a coroutine adds to a Goexit. iter.Pull then hands
// its resumer this, which can be recovered, instead of the Goexit, which cannot.
type Exiting struct{}

func onCoroutine(body func()) (returned bool) {
	defer func() {
		if cause := recover(); cause != nil && cause != (Exiting{}) {
			panic(cause)
		}
	}()
	gstate.Pin()
	run, _ := iter.Pull(func(func(struct{}) bool) {
		defer func() {
			gstate.Pin()
			if cause := recover(); cause != nil {
				panic(cause)
			} else if !returned {
				panic(Exiting{})
			}
		}()
		body()
		returned = true
	})
	run()
	return returned
}
