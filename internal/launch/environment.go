package launch

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuring/gpuring/internal/launch/library"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

// ownPrefix begins each variable that the library reads; preload/src/shared.h lists them.
const ownPrefix = "GPURING_RUN_"

// waitingEnv returns the variables that decide how the program waits.
func waitingEnv(o *options, libraryPath string) []string {
	env := []string{"LD_PRELOAD=" + library.Preload(os.Getenv("LD_PRELOAD"), libraryPath)}
	_, band := o.plan.Band(0)
	if band.Late > 0 {
		env = append(env, ownPrefix+"LATE_US="+strconv.FormatInt(band.Late.Microseconds(), 10))
	}
	if band.CPU > 0 {
		env = append(env, ownPrefix+"CPU="+strconv.FormatFloat(band.CPU, 'f', -1, 64))
	}
	if o.observe {
		env = append(env, ownPrefix+"OBSERVE=1")
	}
	return env
}

// programEnv returns the program's whole environment. The flags replace whatever an
// outer launcher, or -print-env, has left there.
func programEnv(o *options, libraryPath string, m *shared.Memory) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, ownPrefix) || strings.HasPrefix(entry, "LD_PRELOAD=")
	})
	return slices.Concat(env, waitingEnv(o, libraryPath), []string{ownPrefix + "MEMORY=" + m.Path, ownPrefix + "TOKEN=" + m.Token})
}
