package standin

import (
	"fmt"
	"reflect"
	"runtime"
	"unsafe"
)

const maxArgs = 11

// library is a loaded library, which stays loaded.
type library struct{ handle unsafe.Pointer }

// symbol panics on a name that the library lacks: a mistyped one would make a
// test pass without testing anything.
func (l library) symbol(name string) unsafe.Pointer {
	fn := dlsym(l.handle, name)
	if fn == nil {
		panic(fmt.Sprintf("standin: the library has no symbol %q", name))
	}
	return fn
}

// call calls a function that returns an int. Arguments are integers, booleans,
// strings and pointers.
func (l library) call(symbol string, args ...any) int {
	var (
		words  [maxArgs]uintptr
		pinner runtime.Pinner
	)
	defer pinner.Unpin()
	for i, arg := range args {
		if text, ok := arg.(string); ok {
			arg = &append([]byte(text), 0)[0]
		}
		switch v := reflect.ValueOf(arg); {
		case v.CanInt():
			words[i] = uintptr(v.Int())
		case v.CanUint():
			words[i] = uintptr(v.Uint())
		case v.Kind() == reflect.Bool:
			if v.Bool() {
				words[i] = 1
			}
		default:
			pinner.Pin(arg)
			words[i] = v.Pointer()
		}
	}
	return invoke(l.symbol(symbol), &words)
}
