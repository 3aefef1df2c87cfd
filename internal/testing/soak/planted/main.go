// Planted shows that the simulation in internal/testing/soak can fail. It builds that
// test with one bug after another, through an overlay that leaves the tree as it
// is, and succeeds only if the test passes with none and catches each.
//
// Run it in the module's root.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

type bug struct {
	name, file string
	old, new   string
	verdict    string // what the simulation must say of it
}

var bugs = []bug{
	{
		name: "an early completion (Poll queries the oldest mark's event, not its own)",
		file: "gpu/poll.go",
		old:  "event := s.pending(seq).event", new: "event := s.pending(s.done.Load() + 1).event",
		verdict: "early completion",
	},
	{
		name: "a lost wake-up (a cursor moves on to its next mark and tells nobody)",
		file: "gpu/cursor.go",
		old:  "c.seq, c.begun = seq, false\n\t\tc.lookSoon()", new: "c.seq, c.begun = seq, false",
		verdict: "no progress",
	},
	{
		name: "a reused slot (a full ring of marks grows one mark too late)",
		file: "gpu/pending.go",
		old:  "s.last-done == uint64(len(old))", new: "len(old) == 0 || s.last-done > uint64(len(old))",
		verdict: "no progress|out of order|early completion|Poll misses",
	},
	{
		name: "a stranded follower (a leader that leaves appoints another, and does not wake it)",
		file: "gpu/seat.go",
		old:  "signal(c.wake)", new: "",
		verdict: "no progress",
	},
	{
		name: "a seat that stays lent (the timer of a loan is not set)",
		file: "gpu/loan.go",
		old:  "l.recallAfter(l.lentAt)", new: "",
		verdict: "no progress",
	},
	{
		name: "a leader that sleeps on (whoever ends its wait does not ring its alarm)",
		file: "gpu/wait.go",
		old:  "k.alarm.RingBy(0)", new: "",
		verdict: "no progress",
	},
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "planted:", err)
		os.Exit(1)
	}
}

func run() error {
	dir, err := os.MkdirTemp("", "planted")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if out, err := simulate(); err != nil {
		return fmt.Errorf("the simulation fails with no bug planted: %w\n%s", err, out)
	}
	fmt.Println("passes: no bug")
	for _, b := range bugs {
		overlay, err := b.plant(dir)
		if err != nil {
			return fmt.Errorf("%s: %w", b.name, err)
		}
		out, err := simulate("-overlay=" + overlay)
		// A build that fails says neither of these things.
		caught := regexp.MustCompile(`(at \d+ ns: (?:` + b.verdict + `).*)\n\s*(seed \d+)`).FindStringSubmatch(out)
		if err == nil || caught == nil {
			return fmt.Errorf("NOT CAUGHT as %q: %s\n%s", b.verdict, b.name, out)
		}
		fmt.Printf("caught: %s\n        %s, %s\n", b.name, caught[2], caught[1])
	}
	return nil
}

func simulate(flags ...string) (output string, err error) {
	args := append([]string{"test", "-count=1", "-timeout=30s", "-vet=off", "-run=TestSimulation$"}, flags...)
	out, err := exec.Command("go", append(args, "./internal/testing/soak")...).CombinedOutput()
	return string(out), err
}

// plant writes the patched file and its overlay into dir.
func (b bug) plant(dir string) (overlay string, err error) {
	source, err := os.ReadFile(b.file)
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(source), b.old); n != 1 {
		return "", fmt.Errorf("the patch no longer applies: %s has %q %d times, not once", b.file, b.old, n)
	}
	patched := filepath.Join(dir, filepath.Base(b.file))
	if err := os.WriteFile(patched, []byte(strings.Replace(string(source), b.old, b.new, 1)), 0o600); err != nil {
		return "", err
	}
	text, err := json.Marshal(map[string]any{"Replace": map[string]string{b.file: patched}})
	if err != nil {
		return "", err
	}
	overlay = filepath.Join(dir, "overlay.json")
	return overlay, os.WriteFile(overlay, text, 0o600)
}
