//go:build cgo

package main

import (
	"strings"
	"sync"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// object is what a handle can name.
type object interface{ kind() string }

// handles are numbered once for all kinds and never reused, so a stale or
// mistaken one names nothing. They start high, so that an ordinal or a descriptor
// does not pass for one.
var handles = struct {
	sync.RWMutex
	last    uint64
	objects map[uint64]object
}{last: 1 << 32, objects: map[uint64]object{}}

// publish stores o's new handle in *handle before any other thread can find o.
func publish(o object, handle *uint64) uint64 {
	handles.Lock()
	defer handles.Unlock()
	handles.last++
	*handle = handles.last
	handles.objects[*handle] = o
	return *handle
}

// withdraw ends a handle. Of several that race to, one succeeds.
func withdraw(o object, handle uint64) error {
	handles.Lock()
	defer handles.Unlock()
	if handles.objects[handle] == nil {
		return badHandle(o, handle)
	}
	delete(handles.objects, handle)
	return nil
}

func find[T object](handle uint64) (T, error) {
	handles.RLock()
	o, ok := handles.objects[handle].(T)
	handles.RUnlock()
	if !ok {
		return o, badHandle(o, handle)
	}
	return o, nil
}

func badHandle(o object, handle uint64) error {
	return errs.New(gpuring.ErrBadHandle, "%#x is not the handle of an open %s", handle, o.kind())
}

// contain keeps a panic from ending the host's process.
func contain(body func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = errs.New(gpuring.ErrPanic, "a bug in the library: %v", p)
		}
	}()
	return body()
}

// message is an error's text as UTF-8, whatever bytes the host put into it.
func message(err error) string { return strings.ToValidUTF8(err.Error(), "\uFFFD") }
