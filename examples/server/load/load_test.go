package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/examples/server/internal/model"
)

func TestAgainstTheServer(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("there is no go command to build the server with")
	}
	o := options{
		server:      filepath.Join(t.TempDir(), "server"),
		serverFlags: []string{"-device", "sim", "-streams", "2", "-step-base", "1ms"},
		clients:     16, rounds: 2, duration: 300 * time.Millisecond, faultAfter: 40, json: true,
	}
	said, err := exec.Command("go", "build", "-o", o.server, "..").CombinedOutput()
	require.NoError(t, err, string(said))
	all, err := allowedCPUs()
	require.NoError(t, err)

	t.Run("both modes take turns, and then fault", func(t *testing.T) {
		var out, progress strings.Builder
		err := run(t.Context(), o, &out, &progress)
		for o := o; strings.Contains(fmt.Sprint(err), "no client got two tokens") && o.duration < 2*time.Second; {
			o.duration *= 2 // a busy host can keep the server off its cores for a whole turn
			out.Reset()
			err = run(t.Context(), o, &out, &progress)
		}
		require.NoError(t, err)
		assert.Regexp(t, `round 1: reactor .*\nround 1: sync .*\nround 2: sync .*\nround 2: reactor `, progress.String())
		var rows []string
		for line := range strings.Lines(out.String()) {
			var load loadResult
			var fault faultResult
			require.NoError(t, json.Unmarshal([]byte(line), &load))
			require.NoError(t, json.Unmarshal([]byte(line), &fault))
			rows = append(rows, load.Run+" "+load.Mode+" "+load.Cores)
			assert.Contains(t, load.Device, "simulated")
			if load.Run == "fault" {
				assert.Equal(t, o.clients, fault.Errors)
				assert.Contains(t, fault.Example, "ILLEGAL_ADDRESS")
				continue
			}
			for _, figure := range []float64{load.TokensPerS, load.GapP99, load.CPUCores, float64(load.Threads)} {
				assert.Positive(t, figure, line)
			}
		}
		want := []string{"load reactor all", "load sync all", "fault reactor ", "fault sync "}
		if len(all) > 2 {
			want = append(want, "load reactor two", "load sync two")
		}
		assert.ElementsMatch(t, want, rows)
	})

	t.Run("the server and the clients are kept apart", func(t *testing.T) {
		if len(all) < 2 {
			t.Skip("there is one core")
		}
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
		s, err := start(t.Context(), o, "reactor", all[:1])
		require.NoError(t, err)
		require.NoError(t, pinSelf(all[1:]))
		for pid, cpus := range map[string][]int{"self": all[1:], fmt.Sprint(s.cmd.Process.Pid): all[:1]} {
			tasks, _ := filepath.Glob("/proc/" + pid + "/task/*")
			assert.NotEmpty(t, tasks)
			for _, task := range tasks {
				var thread int
				var set unix.CPUSet
				if _, err := fmt.Sscan(filepath.Base(task), &thread); err == nil && unix.SchedGetaffinity(thread, &set) == nil {
					assert.True(t, set.Count() == len(cpus) && set.IsSet(cpus[0]), task)
				}
			}
		}
		require.NoError(t, pinSelf(all))
		assert.NoError(t, s.stop(0))
	})

	t.Run("a server that fails fails the run", func(t *testing.T) {
		for flags, cause := range map[string]string{
			"-device sim -fault-after 3": "ILLEGAL_ADDRESS",
			"-device sim -rows 0":        "-rows is 0",
		} {
			o := o
			o.serverFlags, o.faultAfter, o.duration = strings.Fields(flags), 0, time.Minute
			assert.ErrorContains(t, run(t.Context(), o, io.Discard, io.Discard), cause)
		}
	})
}

func TestOnlyAWholeRightAnswerPasses(t *testing.T) {
	first := model.Next(model.Start("p"))
	one, two := fmt.Sprintf("{\"token\":%d}\n", first), fmt.Sprintf("{\"token\":%d}\n", model.Next(first))
	const done = "{\"done\":true}\n"
	seen := 0
	check := func(answer string) error { return verify(strings.NewReader(answer), "p", 2, func() { seen++ }) }
	assert.NoError(t, check(one+two+done))
	assert.Equal(t, 2, seen)
	for _, answer := range []string{two + one + done, one + one + done, one + done, one + two + two + done} {
		assert.ErrorIs(t, check(answer), errWrong, answer)
	}
	assert.ErrorIs(t, check(one+two), io.EOF)
	assert.Equal(t, &refusal{"closed", "why", 1}, check(one+`{"code":"closed","error":"why"}`+"\n"))
}

func TestOnlyTheDevicesErrorCountsAsTold(t *testing.T) {
	r := judge([]error{
		&refusal{Code: "device_lost", tokens: 7}, &refusal{Code: "device_lost"}, &refusal{Code: "limit"},
		io.ErrUnexpectedEOF, fmt.Errorf("read: %w", context.DeadlineExceeded),
	})
	assert.Equal(t, faultResult{Run: "fault", Clients: 5, Errors: 2, MidStream: 1, Hung: 1, Example: "read: context deadline exceeded"}, r)
}

func TestTurnsArePooled(t *testing.T) {
	a := turn{tally: tally{checked: 120, timed: 100}, elapsed: time.Second, cpu: time.Second, threads: 9}
	b := turn{tally: tally{checked: 330, timed: 300}, elapsed: time.Second, cpu: 2 * time.Second, threads: 7}
	for ms := range time.Duration(100) {
		a.gaps, b.gaps = append(a.gaps, (200-ms)*time.Millisecond), append(b.gaps, (1+ms)*time.Millisecond)
	}
	assert.Equal(t, loadResult{Run: "load", TokensPerS: 200, GapP50: 100, GapP99: 198, CPUCores: 1.5, Threads: 9, Checked: 450},
		summarise(options{}, &child{}, placement{}, []turn{a, b}))
}
