package launch

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/launch/library"
	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/preload"
)

// Trial is what Probe found.
type Trial struct {
	Library string // "" if there is none
	Tried   bool   // this command can take the library, and so the next two count
	Hooked  bool   // a driver call reached a hook
	Slept   bool   // the driver yielded in a wait, and the thread slept there
}

// Probe finds out whether Main can work here: it runs this executable with the library
// and these arguments, and reads what the library reports. An error says what to do.
func Probe(args ...string) (t Trial, err error) {
	if err := process.Supported(); err != nil {
		return t, err
	}
	if t.Library, err = library.Find(preload.Source); err != nil {
		return t, err
	}
	memory, err := shared.New(0)
	if err != nil {
		return t, err
	}
	const self = "/proc/self/exe"
	if obstacle, _ := process.Obstacle(self); obstacle != "" {
		return t, nil // other programs can still take it
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var complaints strings.Builder
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Args[0], cmd.Env, cmd.Stderr = os.Args[0], programEnv(&options{}, t.Library, memory), &complaints
	err = cmd.Run()
	switch loaded := memory.Seen()&shared.SeenLoaded != 0; {
	case !loaded && (err != nil || complaints.Len() > 0):
		return t, errs.New(gpuring.ErrUnsupported, "%s does not load, so build gpuring on this machine (%v): %s",
			t.Library, cmd.ProcessState, strings.TrimSpace(complaints.String()))
	case !loaded:
		return t, errs.New(gpuring.ErrUnsupported, "%s did not report: if it is of another version of gpuring, remove it or install again; "+
			"otherwise a security policy keeps a child from opening %s, and only -print-env can be used", t.Library, memory.Path)
	case err != nil:
		return t, errs.New(gpuring.ErrDriver, "a trial wait failed (%v): %s", cmd.ProcessState, strings.TrimSpace(complaints.String()))
	}
	t.Tried, t.Hooked = true, memory.Seen()&shared.SeenHook != 0
	for _, p := range memory.Processes() {
		t.Slept = t.Slept || p.Totals.Sleeps > 0
	}
	return t, nil
}
