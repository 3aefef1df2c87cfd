package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
)

type driverReport struct {
	Name    string         `json:"name"`
	Devices []deviceReport `json:"devices"`
	problem
}

type deviceReport struct {
	Ordinal  int      `json:"ordinal"`
	Name     string   `json:"name"`
	ID       string   `json:"id"`
	Version  string   `json:"version"`
	Queues   int      `json:"queues"`
	MaxMarks int      `json:"max_marks"`
	Features []string `json:"features"`
	Missing  []string `json:"missing"`
	problem
}

// problem is why a driver or a device cannot be used.
type problem struct {
	Code   string `json:"code,omitempty"`
	Error  string `json:"error,omitempty"`
	Remedy string `json:"remedy,omitempty"`
}

// remedies has, for each vendor, what to do about no driver, no device and a
// device that does not open.
var remedies = map[native.Vendor]struct{ driver, device, open string }{
	native.CUDA: {
		"for an NVIDIA GPU, install its driver (CUDA 11.7 or later; no toolkit is needed) and build with cgo; in a container, use docker run --gpus all",
		"check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists the GPU here",
		"see in nvidia-smi whether its memory is full, or another process holds it in exclusive mode",
	},
	native.HIP: {
		"for an AMD GPU, install the ROCm HIP runtime (5.2 or later) and build with cgo",
		"check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that this user may open /dev/kfd and /dev/dri (groups render and video)",
		"see in rocminfo whether this ROCm supports it, and in rocm-smi whether its memory is full",
	},
}

func problemOf(err error, remedy string) problem {
	return problem{Code: gpuring.CodeOf(err).Name(), Error: message(err), Remedy: remedy}
}

// checkDrivers warns of a GPU that is there but fails. A vendor that is merely
// absent is no fault.
func (c *checkup) checkDrivers() {
	for _, v := range []native.Vendor{native.CUDA, native.HIP} {
		report, remedy := driverReport{Name: v.String(), Devices: []deviceReport{}}, remedies[v]
		n, err := native.Count(v, "")
		if errors.Is(err, gpuring.ErrNoDevice) {
			report.problem = problemOf(err, remedy.device)
		} else if err != nil {
			report.problem = problemOf(err, remedy.driver)
		}
		for ordinal := range n {
			d, err := native.Open(v, "", ordinal)
			if err != nil {
				report.Devices = append(report.Devices, deviceReport{
					Ordinal: ordinal, Features: []string{}, Missing: []string{}, problem: problemOf(err, remedy.open),
				})
				c.warn("%v:%d does not open: %s: %s", v, ordinal, message(err), remedy.open)
				continue
			}
			report.Devices = append(report.Devices, describe(d))
		}
		c.Drivers = append(c.Drivers, report)
	}
	c.Drivers = append(c.Drivers, driverReport{Name: "sim", Devices: []deviceReport{describe(simdriver.New(0, nil))}})
}

// describe closes d.
func describe(d driver.Driver) deviceReport {
	info := d.Info()
	_ = d.Close(false) // nothing was made on it
	report := deviceReport{
		Ordinal: info.Ordinal, Name: info.Name, ID: info.ID, Version: info.Version, Queues: info.Queues, MaxMarks: info.MaxMarks,
		Features: []string{}, Missing: []string{},
	}
	note := func(name string, has bool) {
		if has {
			report.Features = append(report.Features, name)
		} else {
			report.Missing = append(report.Missing, name)
		}
	}
	note("words", info.Words)
	note("bells", info.Bells)
	note("graphs", info.Graphs)
	note("timing", info.Timing)
	return report
}

func (r driverReport) print(line func(topic, format string, args ...any)) {
	explain := func(topic string, p problem) {
		line(topic, "%s", p.Error)
		line("", "remedy: %s", p.Remedy)
	}
	if r.Error != "" {
		explain(r.Name, r.problem)
	}
	for _, d := range r.Devices {
		topic := fmt.Sprintf("%s:%d", r.Name, d.Ordinal)
		if d.Error != "" {
			explain(topic, d.problem)
			continue
		}
		facts := []string{d.Name, "driver " + d.Version, fmt.Sprint(d.Queues, " hardware queues")}
		if r.Name == "sim" {
			facts = facts[:1]
		}
		line(topic, "%s", strings.Join(append(facts, d.Features...), ", "))
		if len(d.Missing) > 0 {
			line("", "no %s: a newer driver may have them, and waits work without", strings.Join(d.Missing, ", "))
		}
	}
}
