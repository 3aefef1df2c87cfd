package launch

import (
	"os"
	"os/exec"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/launch/library"
	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/preload"
)

// Probe finds out whether Main can work here: it runs this executable with the library
// and harmless arguments, and expects the library to report. It returns the library's
// path, if there is one. An error says what to do.
func Probe(args ...string) (libraryPath string, err error) {
	if err := process.Supported(); err != nil {
		return "", err
	}
	if libraryPath, err = library.Find(preload.Source); err != nil {
		return "", err
	}
	memory, err := shared.New(0)
	if err != nil {
		return libraryPath, err
	}
	const self = "/proc/self/exe"
	if obstacle, _ := process.Obstacle(self); obstacle != "" {
		return libraryPath, nil // this command cannot try the library, but other programs can take it
	}
	var complaints strings.Builder
	cmd := exec.Command(self, args...)
	cmd.Args[0], cmd.Env, cmd.Stderr = os.Args[0], programEnv(&options{}, libraryPath, memory), &complaints
	if err := cmd.Run(); err != nil || complaints.Len() > 0 && memory.Seen() == 0 {
		return libraryPath, errs.New(gpuring.ErrUnsupported, "%s does not load, so build gpuring on this machine (%v): %s",
			libraryPath, cmd.ProcessState, strings.TrimSpace(complaints.String()))
	}
	if memory.Seen()&shared.SeenLoaded == 0 {
		return libraryPath, errs.New(gpuring.ErrUnsupported, "%s did not report: if it is of another version of gpuring, remove it or install again; "+
			"otherwise a security policy keeps a child from opening %s, and only -print-env can be used", libraryPath, memory.Path)
	}
	return libraryPath, nil
}
