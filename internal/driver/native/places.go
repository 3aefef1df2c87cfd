package native

// #include "native.h"
import "C"

import "github.com/gpuring/gpuring/internal/driver"

// CUDA takes streams from a pool of the context's. To enlarge that, as driver 580 does at every 43rd
// stream, it waits for all running kernels and holds up the program's launches. A wait must not cause
// that, so idle streams keep places in the pool, and one is destroyed just before a wait makes its own.
type places chan C.gn_stream

// placesAtOpen are for a follower and for the watchdog. Those for bells come with the first stream of our own.
const placesAtOpen = 2

func (d *device) mostPlaces() int { return placesAtOpen + d.info.Queues/2 }

// placesIn returns the places of a context, and whether they are new.
func (d *device) placesIn(at C.gn_device) (places, bool) {
	found, known := d.places.Load(at)
	if !known {
		found, known = d.places.LoadOrStore(at, make(places, d.mostPlaces()))
	}
	kept, _ := found.(places)
	return kept, !known
}

// keepPlaces sees to it that there are n. It may block as making a stream does.
func (d *device) keepPlaces(at C.gn_device, n int) error {
	for kept, _ := d.placesIn(at); d.vendor == CUDA && len(kept) < n; {
		r := C.gn_stream_new(at, C.GN_STREAM_NON_BLOCKING)
		if err := d.check(r); err != nil {
			return err
		}
		select {
		case kept <- r.value:
		default:
			C.gn_stream_destroy(at, r.value)
		}
	}
	return nil
}

// freePlace reports whether there was one.
func (d *device) freePlace(at C.gn_device) bool {
	kept, _ := d.placesIn(at)
	select {
	case idle := <-kept:
		C.gn_stream_destroy(at, idle)
		return true
	default:
		return false
	}
}

func (d *device) NewStream() (driver.Stream, error) {
	if err := d.keepPlaces(d.c, d.mostPlaces()); err != nil {
		return 0, err
	}
	return d.handOut()
}

func (d *device) NewSideStream() (driver.Stream, error) {
	d.freePlace(d.c)
	return d.handOut()
}
