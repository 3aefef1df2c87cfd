package main

import (
	"slices"

	"github.com/gpuring/gpuring/internal/launch"
)

// runReport is whether gpuring run can work here.
type runReport struct {
	Available bool   `json:"available"`
	Library   string `json:"library,omitempty"`
	Error     string `json:"error,omitempty"` // the reason and the remedy
}

func (c *checkup) checkRun() {
	library, err := launch.Probe("version")
	c.Run = runReport{Available: err == nil, Library: library}
	if err != nil {
		c.Run.Error = message(err)
	}
}

func (c *checkup) printRun(line func(topic, format string, args ...any)) {
	if !c.Run.Available {
		line("run", "cannot work: %s", c.Run.Error)
		return
	}
	line("run", "works, with %s", c.Run.Library)
	if !slices.ContainsFunc(c.Drivers, func(d driverReport) bool { return d.Name == "cuda" && len(d.Devices) > 0 }) {
		line("", "but it serves only CUDA, and there is no such device here: see cuda")
	}
}
