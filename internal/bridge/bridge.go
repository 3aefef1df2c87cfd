// Package bridge lets this module's other packages call parts of package gpu that
// users have no need of, with their real types and without exporting them.
//
//	var core = bridge.Into((*gpu.Device)(nil))
//	drv := core.Driver(dev)
//
// The methods of core are in gpu/internals.go.
package bridge

import "errors"

// To is embedded in a public type, under an unexported alias, to tie T to it. Its
// one method is unexported, so only Into can name it.
type To[T any] struct{}

func (To[T]) target(T) {}

// Into returns the zero value of the type that is tied to its argument's type.
func Into[T any](interface{ target(T) }) (zero T) { return zero }

// ErrRehearsed is how a rehearsal's stream accepts a call.
var ErrRehearsed = errors.New("the call was only rehearsed")
