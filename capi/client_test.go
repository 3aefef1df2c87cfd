//go:build cgo

package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// run returns all that a command prints, and fails the test if the command does.
func run(t *testing.T, limit time.Duration, env []string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env, cmd.WaitDelay = append(os.Environ(), env...), time.Second
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v\n%s", args, out)
	return string(out)
}

var fallbackWarning = regexp.MustCompile(`(?m)^.* WARN gpuring: io-uring was asked for.*\n`)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func matches(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

func casesIn(t *testing.T, path string) []string {
	names := matches(`static void case_(\w+)`, read(t, path))
	require.NotEmpty(t, names, path)
	return names
}

func TestHeaderHasTheCodesOfGo(t *testing.T) {
	var want []string
	for code := gpuring.Code(1); code.Name() != "unknown"; code++ {
		want = append(want, fmt.Sprintf("%s = %d", strings.ToUpper(code.Name()), code))
	}
	require.Equal(t, want, matches(`GPURING_ERR_(\w+ = \d+)`, read(t, "gpuring.h")))
}

func TestEverySymbolIsDeclaredAndPinned(t *testing.T) {
	symbols := strings.Fields(read(t, "symbols.txt"))
	require.ElementsMatch(t, symbols, matches(`(?m)^[a-z].*?\b(gpuring_\w+)\(`, read(t, "gpuring.h")))
	require.ElementsMatch(t, symbols, matches(`(?m)^CALL\((\w+)`, read(t, "testdata/layout.c")))
}

func TestInstalledLibrary(t *testing.T) {
	const build = 5 * time.Minute
	cc := cmp.Or(os.Getenv("CC"), "cc")
	dir := t.TempDir()
	asShipped := []string{"GOFLAGS=" + os.Getenv("GOFLAGS") + " -race=false"}
	run(t, build, asShipped, "make", "-C", "..", "-f", "capi/capi.mk", "install", "LIB_OUT="+dir+"/out", "DESTDIR="+dir, "PREFIX=/opt/gpuring")
	lib := filepath.Join(dir, "opt/gpuring/lib")
	flags := func(args ...string) []string {
		return strings.Fields(run(t, build, []string{"PKG_CONFIG_PATH=" + lib + "/pkgconfig"}, append([]string{"pkg-config", "gpuring"}, args...)...))
	}
	strict := append(flags("--cflags"), "-Wall", "-Wextra", "-Werror")

	t.Run("abi", func(t *testing.T) {
		symbols := strings.Fields(read(t, "symbols.txt"))
		const defined = `(?m)^[0-9a-f]+ [^A] (\w+)`
		require.ElementsMatch(t, symbols, matches(defined, run(t, build, nil, "nm", "-D", "--defined-only", lib+"/libgpuring.so")))
		require.ElementsMatch(t, symbols, matches(defined, run(t, build, nil, "nm", "-g", "--defined-only", lib+"/libgpuring.a")))
		require.Contains(t, run(t, build, nil, "readelf", "-d", lib+"/libgpuring.so"), "[libgpuring.so.1]")
		require.Equal(t, strings.Join(matches(`GPURING_ABI_M\w+ (\d+)`, read(t, "gpuring.h")), "."), flags("--modversion")[0])
		run(t, build, nil, append([]string{cc, "-std=c11", "-pedantic", "-fsyntax-only", "testdata/layout.c"}, strict...)...)

		source := filepath.Join(dir, "user.cc")
		require.NoError(t, os.WriteFile(source, []byte("#include <gpuring.h>\nauto options = GPURING_INIT(gpuring_options);\n"), 0o600))
		run(t, build, nil, append([]string{cmp.Or(os.Getenv("CXX"), "c++"), "-std=c++11", "-pedantic", "-fsyntax-only", source}, strict...)...)
	})

	cuda, err := standin.Build(native.CUDA)
	require.NoError(t, err)
	libraries := map[string]string{"sim": dir + "/none", "cuda": cuda}
	t.Run("random programs agree with plain", func(t *testing.T) {
		const programs = 400
		driver := t.TempDir()
		require.NoError(t, os.Symlink(cuda, driver+"/libcuda.so.1"))
		digests := func(name string, more ...string) string {
			program := filepath.Join(dir, name)
			run(t, build, nil, slices.Concat([]string{cc, "-O2", "../preload/testdata/random.c", "-o", program}, strict, more, []string{"-pthread", "-ldl"})...)
			output := run(t, build, []string{"LD_LIBRARY_PATH=" + driver + ":" + lib}, program, "../internal/driver/kernels/kernels.ptx", fmt.Sprint(programs))
			return fallbackWarning.ReplaceAllString(output, "")
		}
		plain := digests("plain")
		require.Equal(t, programs, strings.Count(plain, "\n"))
		require.Equal(t, plain, digests("library", append(flags("--libs"), "-DLIBRARY")...))
	})

	static := flags("--static", "--libs")
	static[slices.Index(static, "-lgpuring")] = "-l:libgpuring.a"

	for linkage, libs := range map[string][]string{"shared": append(flags("--libs"), "-Wl,-rpath,"+lib), "static": static} {
		client := filepath.Join(dir, linkage)
		run(t, build, nil, slices.Concat([]string{cc, "-std=gnu11", "testdata/client.c", "-o", client}, strict, libs, []string{"-pthread", "-ldl"})...)
		require.Equal(t, linkage == "shared", strings.Contains(run(t, build, nil, "readelf", "-d", client), "libgpuring.so"))

		host := filepath.Join(dir, linkage+"-host")
		run(t, build, nil, slices.Concat([]string{cc, "-std=gnu11", "testdata/host.c", "-o", host}, strict, libs, []string{"-pthread", "-ldl"})...)
		for _, name := range casesIn(t, "testdata/host.c") {
			t.Run(linkage+"/host/"+name, func(t *testing.T) {
				require.Empty(t, run(t, time.Minute, nil, host, name))
			})
		}

		for driver, library := range libraries {
			env := []string{"GPURING_CUDA_LIBRARY=" + library, "GPURING_HIP_LIBRARY=" + dir + "/none"}
			for _, name := range casesIn(t, "testdata/client.c") {
				if name == "signals" && driver == "cuda" {
					continue // the engine's own threads would take them
				}
				if strings.HasPrefix(name, "cuda_") && driver != "cuda" {
					continue
				}
				t.Run(linkage+"/"+driver+"/"+name, func(t *testing.T) {
					want := ""
					for code := gpuring.Code(-1); name == "codes" && code < 100; code++ {
						want += code.Name() + "\n"
					}
					output := run(t, 30*time.Second, env, client, driver, name)
					if nouringtest.Refusal() != nil { // each open then warns, as it should
						output = fallbackWarning.ReplaceAllString(output, "")
					}
					require.Equal(t, want, output)
				})
			}
		}
	}
}
