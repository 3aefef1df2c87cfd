package bench

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// progress is one line that a terminal rewrites at every turn. Elsewhere it is
// a line for each scenario. It is never written during a turn.
type progress struct {
	out      io.Writer
	terminal bool
}

func newProgress(out io.Writer) *progress {
	p := &progress{out: out}
	if f, ok := out.(*os.File); ok && os.Getenv("TERM") != "dumb" {
		_, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS)
		p.terminal = err == nil
	}
	return p
}

func (p *progress) stage(text string) {
	if p.terminal {
		p.detail(text)
	} else {
		_, _ = fmt.Fprintln(p.out, text)
	}
}

func (p *progress) detail(text string) {
	if p.terminal {
		_, _ = fmt.Fprint(p.out, "\r\x1b[K", text)
	}
}

func (p *progress) clear() { p.detail("") }
