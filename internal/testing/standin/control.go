package standin

import (
	"fmt"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// Controller throws the switches of one stand-in. Any goroutine may use it. Its
// methods panic on a symbol or device that the library does not have. C and
// Python reach the same switches through the standin_ symbols of csrc/core.c.
type Controller struct{ library }

// Control loads a path from Build. It fails with ErrNoDriver if that cannot be
// loaded, and with ErrInvalid if it is no stand-in.
func Control(libraryPath string) (*Controller, error) {
	handle, err := dlopen(libraryPath)
	if err != nil {
		return nil, err
	}
	if dlsym(handle, "standin_fault") == nil {
		return nil, errs.New(gpuring.ErrInvalid, "%s is no stand-in", libraryPath)
	}
	return &Controller{library{handle}}, nil
}

// Fault poisons a device until its last context is destroyed: no further
// word is written, no callback runs, and its calls return status. On HIP every
// call does, on both devices.
func (c *Controller) Fault(device, status int) { c.fault(device, status, false) }

// LoseSilently stops a device's work, which stays pending. The next submission,
// or freeing of memory, returns status, and from then on it is as Fault.
func (c *Controller) LoseSilently(device, status int) { c.fault(device, status, true) }

func (c *Controller) fault(device, status int, silent bool) {
	if c.call("standin_fault", device, status, silent) != 0 {
		panic(fmt.Sprintf("standin: cannot give device %d status %d", device, status))
	}
}

func (c *Controller) onSymbol(control, symbol string, value any) int {
	c.symbol(symbol)
	return c.call(control, symbol, value)
}

// Hang blocks every call of a vendor's symbol at its start, until Unhang.
func (c *Controller) Hang(symbol string) { c.onSymbol("standin_hang", symbol, true) }

// Unhang lets the blocked calls go on.
func (c *Controller) Unhang(symbol string) { c.onSymbol("standin_hang", symbol, false) }

// Hung returns how many calls of symbol are blocked.
func (c *Controller) Hung(symbol string) int { return c.onSymbol("standin_hung", symbol, 0) }

// Calls returns how often symbol has been called.
func (c *Controller) Calls(symbol string) int { return c.onSymbol("standin_calls", symbol, 0) }

// FailNext makes the next call of symbol return status and do nothing.
func (c *Controller) FailNext(symbol string, status int) {
	c.onSymbol("standin_fail_next", symbol, status)
}

// DropSignals sets whether write-value stores and host callbacks are skipped
// when their turn comes. Events are not affected.
func (c *Controller) DropSignals(words, callbacks bool) {
	c.call("standin_drop_signals", words, callbacks)
}

// LoadLazily sets whether CUDA loads a kernel when it is first looked up. Later records
// then complete only with all the work that was queued before that.
func (c *Controller) LoadLazily(on bool) { c.call("standin_lazy", on) }

// Holding returns how many calls wait for the device in a free, in a copy with
// pageable memory, or for room in a queue. On CUDA they hold up other calls.
func (c *Controller) Holding() int { return c.call("standin_holding") }

// Spun returns how many syncs of an event, or of CUDA's default stream, have spun instead of sleeping.
func (c *Controller) Spun() int { return c.call("standin_spun") }

// SetVersion sets the number that the library reports, in the vendor's form.
func (c *Controller) SetVersion(number int) { c.call("standin_version", number) }

// Counts is what has been made and not destroyed. All is 0 after a clean close.
type Counts struct {
	Streams, Events, Allocations, Graphs, Modules int

	Contexts  int // references to primary contexts, and other contexts; 0 on HIP
	Reclaimed int // objects that went only with their context, on a healthy device
}

// Live counts over both devices. A lost device refuses to destroy anything.
func (c *Controller) Live() Counts {
	var n [7]int32
	c.call("standin_live", &n)
	return Counts{int(n[0]), int(n[1]), int(n[2]), int(n[3]), int(n[4]), int(n[5]), int(n[6])}
}

// Violations lists, as "symbol: what", the calls that a real driver need not
// survive: those with no context or the wrong one, with an unknown or freed
// handle, inside a host callback, or freeing memory that queued work touches.
// It keeps the first 16 KiB.
func (c *Controller) Violations() []string {
	var text [16 << 10]byte
	n := c.call("standin_violations", &text, len(text))
	return strings.FieldsFunc(string(text[:n]), func(r rune) bool { return r == '\n' })
}
