//go:build cgo

package launch

import (
	"flag"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
)

func TestFlagsAreFixed(t *testing.T) {
	var help strings.Builder
	_, err := parse([]string{"-h"}, &help)
	require.ErrorIs(t, err, flag.ErrHelp)
	names := strings.Join(regexp.MustCompile(`(?m)^  -\S+`).FindAllString(help.String(), -1), "")
	require.Equal(t, "  -dump  -json  -metrics  -observe  -on-stall  -plan  -polls  -print-env  -quiet  -stall-after  -stall-limit  -trace", names)
}

func TestFlagsAsPeopleTypeThem(t *testing.T) {
	want := &options{quiet: true, metrics: "127.0.0.1:9400", stallAfter: 90 * time.Second, command: []string{"prog", "–v", "-quiet"}}
	for _, args := range [][]string{
		{"-quiet", "-metrics", "9400", "-stall-after", "90s", "--"},
		{"--quiet", "--metrics=:9400", "--stall-after=1m30s", "-stall-limit", "0"},
		{"–quiet", "—metrics", " “９４００”\r", "-stall-after", "1.5 Min", "-stall-limit", "OFF", "-plan", " AUTO ", "—"},
		{"-quiet", "-metrics", "http://127.0.0.1:9400/metrics", "-stall-after", "\ufeff９０ seconds"},
	} {
		got, err := parse(append(args, want.command...), io.Discard)
		require.NoError(t, err, "%q", args)
		require.Equal(t, want, got, "%q", args)
	}
}

func TestBadFlagsNameTheCause(t *testing.T) {
	for args, want := range map[string]string{
		"":                                "needs a program",
		"-quiet --":                       "needs a program",
		"-m model prog":                   "not defined: -m",
		"-json":                           "needs an argument",
		"-json -- prog":                   "-json needs a value",
		"-trace -quiet prog":              "-trace needs a value",
		"-json - -trace - prog":           "both name standard output",
		"-metrics= prog":                  "-metrics needs a value",
		"-metrics 70000 prog":             "no address",
		"-metrics localhost prog":         "no address",
		"-stall-after 30 prog":            "write it as",
		"-stall-limit -5s prog":           "-stall-limit",
		"-stall-limit 1,5s prog":          "-stall-limit",
		"-plan fast prog":                 "fast",
		"-plan poll prog":                 "cannot follow",
		"-plan auto;rows>=4:auto":         "no bands",
		"-print-env -json x":              "needs the launcher",
		"-print-env -dump x":              "needs the launcher",
		"-dump -- prog":                   "-dump needs a value",
		"-on-stall x -stall-after 0 prog": "would never run",
		"-print-env -observe":             "needs the launcher",
	} {
		_, err := parse(strings.Fields(args), io.Discard)
		require.ErrorContains(t, err, want, args)
		require.Contains(t, []gpuring.Code{gpuring.ErrInvalid, gpuring.ErrPlan}, gpuring.CodeOf(err), args)
	}
}

func TestRefusedRunChangesNoFile(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = taken.Close() }()
	t.Chdir(t.TempDir())
	files := map[string]string{"old": "kept", "my-script": "#!/bin/sh\ntouch ran\n", "windows": "#!/bin/sh\r\ntouch ran\r\n"}
	for name, content := range files {
		require.NoError(t, os.WriteFile(name, []byte(content), 0o700))
	}
	require.NoError(t, os.Chmod("old", 0o600))
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"-json old no-such-program", 127, `"no-such-program" is not found on the PATH`},
		{"./absent", 127, "is not found"},
		{"my-script", 127, "write ./my-script"},
		{"A=1 ./my-script", 127, "set variables before"},
		{"-json old -trace new ./windows", 127, "Windows line endings"},
		{"./old", 126, "permission denied"},
		{"/", 126, "is a directory"},
		{"-json new -trace absent/trace ./my-script", 1, "cannot write the -trace file: open absent/trace: no such file"},
		{"-json . ./my-script", 1, "cannot write the -json file"},
		{"-json new -dump old/dumps ./my-script", 1, "cannot write in the -dump folder"},
		{"-dump 100% ./my-script", 1, "choose one without"},
		{"-json old -trace ./old ./my-script", 1, "both name"},
		{"-trace my-script ./my-script", 1, "the program itself"},
		{"-json old -metrics " + taken.Addr().String() + " ./my-script", 1, "address already in use"},
	} {
		_, stderr, status := finish(t, launcherFor(strings.Fields(c.args)...))
		require.Contains(t, stderr, c.want)
		require.Equal(t, c.status, status, c.args)
		entries, err := os.ReadDir(".")
		require.NoError(t, err)
		require.Len(t, entries, len(files), c.args)
		for name, want := range files {
			got, err := os.ReadFile(name)
			require.NoError(t, err)
			require.Equal(t, want, string(got), c.args)
		}
	}
}

func TestFullDiskFailsOnlyARunThatSucceeded(t *testing.T) {
	for _, name := range []string{"-json", "-trace"} {
		for code, want := range map[string]int{"0": 1, "9": 9} {
			_, stderr, status := finish(t, launcherFor(name, "/dev/full", "sh", "-c", "exit "+code))
			require.Regexp(t, "cannot write the "+name+" file: .*no space left", stderr)
			require.Equal(t, want, status)
		}
	}
}

func TestProgramThatTakesNoLibraryRunsWithAWarning(t *testing.T) {
	check := func(t *testing.T, path, want string) {
		stdout, stderr, status := finish(t, launcherFor(path))
		require.Zero(t, status, stderr)
		require.Contains(t, stdout, "pid ")
		require.Regexp(t, want+".*: it runs unchanged\n.*no hook was reached: the program "+want, stderr)
	}
	path := filepath.Join(t.TempDir(), "program")
	require.NoError(t, cc("-static", "-I../../preload/src", "-o", path, "testdata/puppet.c"))
	check(t, path, "is statically linked")
	t.Run("setuid", func(t *testing.T) {
		require.NoError(t, cc("-I../../preload/src", "-o", path, "testdata/puppet.c"))
		if err := os.Chown(path, os.Getuid()+1, -1); err != nil {
			t.Skip("only root can make another user's file")
		}
		require.NoError(t, os.Chmod(path, 0o700|os.ModeSetuid))
		check(t, path, "is setuid")
	})
}

func TestEnvironment(t *testing.T) {
	t.Setenv("LD_PRELOAD", "libm.so.6 "+empty)
	t.Setenv("GPURING_RUN_OBSERVE", "1")
	stdout, stderr, status := finish(t, launcherFor("-print-env"))
	require.Zero(t, status, stderr)
	require.Equal(t, "LD_PRELOAD=libm.so.6:"+empty+"\n", stdout)

	for text, want := range map[string]string{"auto:late_us=50": "GPURING_RUN_LATE_US=50", "Auto: CPU=0.001": "GPURING_RUN_CPU=0.001"} {
		stdout, _, _ = finish(t, launcherFor("-plan", text, "-print-env"))
		require.Equal(t, []string{want}, strings.Fields(stdout)[1:])
	}

	stdout, _, _ = finish(t, launcherFor("env"))
	require.Contains(t, stdout, "\nLD_PRELOAD=libm.so.6:"+empty+"\n")
	require.NotContains(t, stdout, "GPURING_RUN_OBSERVE")

	stdout, stderr, status = finish(t, exec.Command("env", "-u", "PATH", self, "run", "env"))
	require.Zero(t, status, stderr)
	require.NotRegexp(t, "(?m)^PATH=", stdout)

	stdout, _, _ = finish(t, launcherFor(self, "run", "-observe", "env"))
	require.Contains(t, stdout, "\nGPURING_RUN_OBSERVE=1\n")
	require.Equal(t, 1, strings.Count(stdout, "GPURING_RUN_MEMORY="))
}
