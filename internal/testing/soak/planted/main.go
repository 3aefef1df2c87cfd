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
		name: "an early completion (a query asks about the oldest mark's event, not its own)",
		file: "internal/wait/poll.go",
		old:  "t.pending(seq).event\n\tt.mu.Unlock()", new: "t.pending(t.done.Load() + 1).event\n\tt.mu.Unlock()",
		verdict: "early completion",
	},
	{
		name: "a lost wake-up (a cursor moves on to its next mark and tells nobody)",
		file: "internal/wait/cursor.go",
		old:  "c.seq, c.begun = seq, false\n\t\tc.lookSoon()", new: "c.seq, c.begun = seq, false",
		verdict: "no progress",
	},
	{
		name: "a reused slot (a full ring of marks grows one mark too late)",
		file: "internal/wait/pending.go",
		old:  "t.last-done == uint64(len(old))", new: "len(old) == 0 || t.last-done > uint64(len(old))",
		verdict: "no progress|out of order|early completion|Poll misses",
	},
	{
		name: "a stranded follower (a leader that leaves appoints another, and does not wake it)",
		file: "internal/wait/seat.go",
		old:  "signal(c.wake)", new: "",
		verdict: "no progress",
	},
	{
		name: "a seat that stays lent (the timer of a loan is not set)",
		file: "internal/wait/loan.go",
		old:  "l.recallAfter(l.lentAt)", new: "",
		verdict: "no progress",
	},
	{
		name: "a leader that sleeps on (whoever ends its wait does not ring its alarm)",
		file: "internal/wait/caller.go",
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
	const soak = "./internal/testing/soak"
	if out, err := output("go", "test", "-count=1", "-vet=off", "-run=TestSimulation$", soak); err != nil {
		return fmt.Errorf("the simulation fails with no bug planted: %w\n%s", err, out)
	}
	fmt.Println("passes: no bug")
	program := filepath.Join(dir, "soak.test")
	for _, b := range bugs {
		overlay, err := b.plant(dir)
		if err != nil {
			return fmt.Errorf("%s: %w", b.name, err)
		}
		if out, err := output("go", "test", "-c", "-vet=off", "-overlay="+overlay, "-o", program, soak); err != nil {
			return fmt.Errorf("%s: %w\n%s", b.name, err, out)
		}
		if err := b.catch(program); err != nil {
			return err
		}
	}
	return nil
}

// seeds is about how many an ordinary run of the simulation has.
const seeds = 15

// catch tries one seed at a time, since a bug may crash or hang some of them.
func (b bug) catch(program string) error {
	verdict := regexp.MustCompile(`at \d+ ns: (?:` + b.verdict + `).*`)
	for seed := 1; seed <= seeds; seed++ {
		out, err := output(program, "-test.timeout=10s", "-test.run=TestSimulation$", fmt.Sprint("-seed=", seed))
		if said := verdict.FindString(out); err != nil && said != "" {
			fmt.Printf("caught: %s\n        seed %d, %s\n", b.name, seed, said)
			return nil
		}
	}
	return fmt.Errorf("NOT CAUGHT as %q in %d seeds: %s", b.verdict, seeds, b.name)
}

func output(program string, args ...string) (string, error) {
	out, err := exec.Command(program, args...).CombinedOutput()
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
