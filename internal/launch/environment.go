package launch

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuring/gpuring/internal/launch/library"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

// ownPrefix begins each variable that the launcher sets for the library.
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
	if o.polls {
		env = append(env, ownPrefix+"POLLS=1")
	}
	return env
}

// programEnv returns the program's whole environment, with more in it. The flags replace whatever an
// outer launcher, or -print-env, has left there.
func programEnv(o *options, libraryPath string, m *shared.Memory, more ...string) []string {
	// The library tells AddressSanitizer this too, but not in a program that has default options of its own.
	const asan = "verify_asan_link_order=0"
	if options := os.Getenv("ASAN_OPTIONS"); !strings.Contains(options, asan) {
		more = append(more, strings.TrimSuffix("ASAN_OPTIONS="+asan+":"+options, ":"))
	}
	added := slices.Concat(waitingEnv(o, libraryPath), more, []string{ownPrefix + "MEMORY=" + m.Path, ownPrefix + "TOKEN=" + m.Token})
	if o.dump != "" {
		return withVariables(added, ownPrefix, "CUDA_ENABLE_CPU_COREDUMP_ON_EXCEPTION=") // 0 is the old way to say skip_abort
	}
	return withVariables(added, ownPrefix)
}

// withVariables returns this process's environment with some variables set, and without those that begin with a prefix.
func withVariables(added []string, without ...string) []string {
	for _, entry := range added {
		without = append(without, entry[:strings.IndexByte(entry, '=')+1])
	}
	return append(slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc(without, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	}), added...)
}
