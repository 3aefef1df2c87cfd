package dispatch

import (
	"encoding/binary"
	"fmt"
	"unsafe"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
)

// Encoder takes a provider's commands. They are checked as the methods of
// gpu.Stream check them, and a bad one gets the submission refused with
// BadProvider. A copy or fill of no bytes is no command.
type Encoder struct {
	rehearsal *gpu.Stream
	key       []byte
	launch    driver.Launch
	queue     func(driver.Driver, driver.Stream) error // queueAll, bound once
	attempt
}

// attempt is the part of an Encoder that each submission begins anew.
type attempt struct {
	commands []command
	args     []uint64
	preamble int // how many commands are uploads and scratch fills
	batch    int
	current  Attribution
	err      error

	after   []gpu.Mark
	program *Program // if the nodes are replayed
	timed   *timedRun
	watch   stopwatch
	reached bool // the driver
	queued  int  // calls that it took
	whole   bool // it took them all
}

type command struct {
	kernel      *gpu.Kernel // nil unless it is a launch
	grid, block [3]uint32
	shared      uint32
	args        Range      // in attempt.args
	dst, src    gpu.Buffer // a fill has no src
	value       byte
	Attribution
}

func newEncoder(s *gpu.Stream) *Encoder {
	e := &Encoder{rehearsal: core.Rehearsal(s)}
	e.queue = e.queueAll
	return e
}

func (e *Encoder) reset() { e.attempt = attempt{commands: e.commands[:0], args: e.args[:0]} }

func rehearsed(err error) error {
	if err == bridge.ErrRehearsed { //nolint:errorlint // never wrapped, and on the path of every command
		return nil
	}
	return err
}

// accept keeps the first error, and reports whether there is none.
func (e *Encoder) accept(err error) bool {
	if e.err == nil {
		e.err = err
	}
	return e.err == nil
}

// add returns a new command to fill in, which is too large to copy at each launch.
func (e *Encoder) add() *command {
	e.commands = append(e.commands, command{})
	c := &e.commands[len(e.commands)-1]
	c.Attribution = e.current
	return c
}

// Launch adds a kernel launch, as gpu.Stream.Launch describes it.
func (e *Encoder) Launch(k *gpu.Kernel, shape gpu.Shape, args ...uint64) {
	if e.accept(rehearsed(e.rehearsal.Launch(k, shape, args...))) {
		c := e.add()
		c.kernel, c.args, c.shared = k, Range{len(e.args), len(args)}, uint32(shape.SharedBytes)
		for i := range 3 {
			c.grid[i], c.block[i] = uint32(max(shape.Grid[i], 1)), uint32(max(shape.Block[i], 1))
		}
		e.args = append(e.args, args...)
	}
}

// Copy adds a copy between two buffers of the same length.
func (e *Encoder) Copy(dst, src gpu.Buffer) {
	if e.accept(rehearsed(e.rehearsal.Copy(dst, src))) && dst.Len() > 0 {
		c := e.add()
		c.dst, c.src = dst, src
	}
}

// Fill adds the setting of every byte of dst to value.
func (e *Encoder) Fill(dst gpu.Buffer, value byte) {
	if e.accept(rehearsed(e.rehearsal.Fill(dst, value))) && dst.Len() > 0 {
		c := e.add()
		c.dst, c.value = dst, value
	}
}

// Attribute says what the node's next commands are for. Until it is called they
// compute for all of the node's participants. Only Initialisation may name a
// part of them; anything else is refused as a bad command is.
func (e *Encoder) Attribute(phase Phase, participants Range) {
	e.current.Phase, e.current.Participants = phase, participants
	e.accept(e.current.check(e.batch))
}

func (e *Encoder) argsOf(c *command) []uint64 { return e.args[c.args.First:][:c.args.Count] }

// fingerprint spells out the nodes' commands and their attribution in full, so
// that equal keys are equal programs. It is valid until the next call.
func (e *Encoder) fingerprint() []byte {
	key := e.key[:0]
	put := func(words ...uint64) {
		for _, word := range words {
			key = binary.LittleEndian.AppendUint64(key, word)
		}
	}
	for i := e.preamble; i < len(e.commands); i++ {
		c := &e.commands[i]
		put(uint64(uintptr(unsafe.Pointer(c.kernel))), uint64(len(c.Node)), uint64(c.Phase),
			uint64(c.Whole.First), uint64(c.Whole.Count), uint64(c.Participants.First), uint64(c.Participants.Count))
		key = append(key, c.Node...)
		if c.kernel == nil {
			put(c.dst.Addr(), c.src.Addr(), uint64(c.dst.Len()), uint64(c.value))
			continue
		}
		for i := range 3 {
			put(uint64(c.grid[i])<<32 | uint64(c.block[i]))
		}
		put(uint64(c.shared), uint64(c.args.Count))
		put(e.argsOf(c)...)
	}
	e.key = key
	return key
}

// queueAll hands the commands to the driver, with no other caller's between them.
func (e *Encoder) queueAll(drv driver.Driver, s driver.Stream) error {
	for i, m := range e.after { // a wait touches no memory, so a failure here is a refusal
		if err := core.After(m, drv, s); err != nil {
			return fmt.Errorf("dependency %d: %w", i, err)
		}
	}
	e.watch.lap(&e.watch.Reserve)
	err := e.queueEach(drv, s)
	e.watch.lap(&e.watch.Submit)
	e.reached, e.whole = true, err == nil
	return err
}

func (e *Encoder) queueEach(drv driver.Driver, s driver.Stream) error {
	for i, step := 0, 1; i < len(e.commands); i += step {
		var err error
		if i >= e.preamble {
			err = e.timed.stamp(drv, s)
		}
		switch {
		case err != nil:
		case i >= e.preamble && e.program != nil:
			step = len(e.commands) - i
			err = drv.LaunchGraph(s, core.Graph(e.program.graph))
		default:
			err = e.queueOne(drv, s, &e.commands[i])
		}
		if err != nil {
			return err
		}
		e.queued++
	}
	return e.timed.stamp(drv, s)
}

func (e *Encoder) queueOne(drv driver.Driver, s driver.Stream, c *command) error {
	switch {
	case c.kernel != nil:
		l := &e.launch
		l.Function, l.Grid, l.Block, l.SharedBytes = core.Function(c.kernel), c.grid, c.block, c.shared
		l.NumArgs = copy(l.Args[:], e.argsOf(c))
		return drv.Launch(s, l)
	case c.src.Len() > 0:
		return drv.Copy(s, c.dst.Addr(), c.src.Addr(), c.dst.Len())
	}
	return drv.Fill(s, c.dst.Addr(), c.value, c.dst.Len())
}

// buffers lists the memory that a submission is known to use. What kernels reach
// through their arguments is not known.
func (e *Encoder) buffers(sub *Submission) []gpu.Buffer {
	all := append([]gpu.Buffer(nil), sub.Scratch...)
	for i := range e.commands {
		if c := &e.commands[i]; c.kernel == nil {
			all = append(all, c.dst, c.src)
		}
	}
	return all
}
