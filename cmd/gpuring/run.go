package main

import (
	"errors"
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/launch"
)

// runReport is whether gpuring run can work here.
type runReport struct {
	Available bool   `json:"available"`
	Library   string `json:"library,omitempty"`
	Error     string `json:"error,omitempty"`  // the reason and the remedy
	Sleeps    *bool  `json:"sleeps,omitempty"` // in this machine's driver, if there is a device to try
	hooked    bool
}

// trialCommand is doctor's own: it makes one plain wait on the first CUDA device.
const trialCommand = "trial"

func trialWait() error {
	d, err := native.Open(native.CUDA, "", 0)
	if err != nil {
		return err
	}
	image, _ := kernels.Image(native.CUDA.String())
	module, err := d.LoadModule(image)
	if err != nil {
		return err
	}
	busy, missing := d.Function(module, kernels.Busy)
	stream, err := d.NewStream()
	if err := errors.Join(missing, err); err != nil {
		return err
	}
	one := [3]uint32{1, 1, 1}
	err = d.Launch(stream, &driver.Launch{Function: busy, Grid: one, Block: one, NumArgs: 3, Args: [driver.MaxArgs]uint64{uint64(200 * time.Millisecond)}})
	return errors.Join(err, d.SyncStream(stream))
}

func (c *checkup) hasCUDA() bool {
	return slices.ContainsFunc(c.Drivers, func(d driverReport) bool {
		return d.Name == native.CUDA.String() && len(d.Devices) > 0 && d.Devices[0].Error == ""
	})
}

func (c *checkup) checkRun() {
	command := "version"
	if c.hasCUDA() {
		command = trialCommand
	}
	trial, err := launch.Probe(command)
	c.Run = runReport{Available: err == nil, Library: trial.Library, hooked: trial.Hooked}
	if err != nil {
		c.Run.Error = message(err)
	} else if trial.Tried && c.hasCUDA() {
		c.Run.Sleeps = &trial.Slept
	}
}

func (c *checkup) printRun(line func(topic, format string, args ...any)) {
	if !c.Run.Available {
		line("run", "cannot work: %s", c.Run.Error)
		return
	}
	line("run", "works, with %s", c.Run.Library)
	switch {
	case !c.hasCUDA():
		line("", "but it serves only CUDA, and there is no such device here: see cuda")
	case c.Run.Sleeps == nil:
	case *c.Run.Sleeps:
		line("", "a trial wait slept inside this driver")
	case c.Run.hooked:
		line("", "but this driver did not yield in a trial wait: programs are watched, and spin as they do plain")
	default:
		line("", "but in a trial its calls reached no hook: programs run as they do plain. GPURING_DEBUG=1 gpuring run -- gpuring doctor shows why")
	}
}
