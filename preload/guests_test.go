package preload_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/driver/native"
)

// build compiles C text with a command in which $0 is the output and $1 the source.
func build(t *testing.T, command, text string) string {
	t.Helper()
	needCompiler(t)
	path := filepath.Join(t.TempDir(), "built")
	require.NoError(t, os.WriteFile(path+".c", []byte("#define _GNU_SOURCE\n"+text), 0o600))
	run(t, nil, "sh", "-c", command, path, path+".c")
	return path
}

// unchanged runs a command plain and under the launcher, and returns the launcher's summary.
func unchanged(t *testing.T, env []string, command ...string) summary {
	t.Helper()
	plain := run(t, env, command...)
	output, s := launched(t, env, "-quiet", command...)
	require.Equal(t, plain, output)
	return s
}

func needMounts(t *testing.T) {
	t.Helper()
	if out, err := exec.Command("unshare", "-rm", "true").CombinedOutput(); err != nil {
		t.Skipf("no mount namespace here: %v: %s", err, out)
	}
}

func folderOf(variable string) string { return strings.TrimPrefix(variable, "LD_LIBRARY_PATH=") }

func TestASharerKeepsItsQuotaAndTheWaitsSleep(t *testing.T) {
	found := driver(t, native.CUDA)
	linked := fmt.Sprintf(" testdata/tenant.c -L%s -l:libcuda.so.1 -ldl", folderOf(found))
	tenants := map[string]string{
		"bound lazily":  compile(t, "lazy", "-Wl,-z,lazy"+linked),
		"bound at once": compile(t, "now", "-Wl,-z,now,-z,relro -fno-plt"+linked),
		"not movable":   compile(t, "fixed", "-no-pie -fno-pie"+linked),
		"by address":    compile(t, "by-address", "-DBY_ADDRESS testdata/tenant.c -ldl"),
	}
	const sharerSources = "-O2 -shared -fPIC testdata/sharer.c -ldl"
	sharer := compile(t, "sharer.so", sharerSources)
	inPlace := func(name, flags string) []string {
		dir := t.TempDir()
		require.NoError(t, os.Symlink(compile(t, name, flags+sharerSources), filepath.Join(dir, "libcuda.so.1")))
		return []string{"LD_LIBRARY_PATH=" + dir, "SHARER_DRIVER=" + filepath.Join(folderOf(found), "libcuda.so.1")}
	}
	const inEtc = `mount -t tmpfs none /etc && echo "$0" > /etc/ld.so.preload && exec "$@"`
	for place, c := range map[string]struct{ env, prefix []string }{
		"first":                     {env: []string{"LD_PRELOAD=" + sharer}},
		"last":                      {prefix: []string{"sh", "-c", `LD_PRELOAD="$LD_PRELOAD $0" exec "$@"`, sharer}},
		"in ld.so.preload":          {prefix: []string{"unshare", "-m", "sh", "-c", inEtc, sharer}},
		"as the driver":             {env: inPlace("forwards.so", "-DFORWARDS ")},
		"as the driver, and yields": {env: inPlace("yields.so", "-DFORWARDS -DYIELDS ")},
	} {
		for how, tenant := range tenants {
			t.Run(place+"/"+how, func(t *testing.T) {
				if slices.Contains(c.prefix, "unshare") && exec.Command("unshare", "-m", "true").Run() != nil {
					t.Skip("needs root")
				}
				output, s := launched(t, append([]string{found, "SHARER_QUOTA_MB=64"}, c.env...), "-quiet", append(c.prefix, tenant, ptx)...)
				assert.Equal(t, "schedule 0, within the quota 0, beyond it 2, launches seen 5\n", output)
				assert.Equal(t, 5, s.Waits)
				assert.Positive(t, s.Slept)
			})
		}
	}
}

func TestPluginsAreServedAndKeepWhatIsTheirs(t *testing.T) {
	found := driver(t, native.CUDA)
	// It opens and closes the plugin several times, and with it the driver.
	host := build(t, `cc -o "$0" "$1" -ldl`, `#include <dlfcn.h>
		#include <stdlib.h>
		int main(int count, char **a) {
		  for (int i = 0; i < 5; i++) {
		    void *plugin = dlopen(a[1], atoi(a[2]));
		    if (!plugin || ((int (*)(void))dlsym(plugin, "engine"))() || dlclose(plugin)) return 1;
		  }
		  return dlsym(RTLD_DEFAULT, "cuInit") != 0;
		}`)
	const calls = `void *c; return cuInit(0) || cuDevicePrimaryCtxRetain(&c, 0) || cuCtxSetCurrent(c) || cuCtxSynchronize();`
	const find = "#include <dlfcn.h>\n#define FIND(name) dlsym(dlopen(\"libcuda.so.1\", RTLD_NOW), #name)\n"
	const each = "X(cuInit) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuCtxSynchronize)\n"
	for name, text := range map[string]string{
		"links it":      "#define X(f) int f();\n" + each + "int engine(void) {" + calls + "}",
		"has variables": find + "#define X(f) int (*f)();\n" + each + "#undef X\n#define X(f) if (!f) f = FIND(f);\nint engine(void) {" + each + calls + "}",
		"has stubs": find + "#define X(f) int f(a, b) long a, b; { own++; return ((int (*)())FIND(f))(a, b); }\nstatic int own;\n" + each +
			"static int call(void) {" + calls + "}\nint engine(void) { own = 0; return call() || own != 4; }",
	} {
		plugin := build(t, `cc -std=gnu11 -w -shared -fPIC -o "$0" "$1" -ldl -Wl,--as-needed -l:libcuda.so.1 -L`+folderOf(found), text)
		for mode, flags := range map[string]string{"lazy": "1", "now": "2", "deep": "10"} {
			t.Run(name+"/"+mode, func(t *testing.T) { assert.Equal(t, 5, unchanged(t, []string{found}, host, plugin, flags).Waits) })
		}
	}
}

// A small driver of the test's own calls back, takes many arguments, and waits in a fill.
func TestHooksPassArgumentsStacksAndExceptionsThrough(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Rename(build(t, `cc -shared -fPIC -o "$0" "$1"`, `#include <sched.h>
		int cuInit(void) { return 0; }
		int cuCall(void (*f)(void)) { return f(), 0; }
		long cuWide(int a, float x, int b, int c, int d, int e, double y, int f, int g, int h, int i, int j, int k, int l, int m, int n, int o, long p) {
		  return a + b + c + d + e + f + g + h + i + j + k + l + m + n + o + p + (long)(x * y);
		}
		int cuLaunchKernel(void) { return 0; }
		int cuMemsetD32_v2(void) { for (int i = 0; i < 3; i++) sched_yield(); return 0; }`), dir+"/libcuda.so.1"))
	require.NoError(t, os.Rename(build(t, `cc -shared -fPIC -o "$0" "$1"`,
		`double cuSum(double a, double b, double c, double d, double e) { return a + b + c + d + e; }`), dir+"/libcuda_plugin.so"))
	program := build(t, `g++ -U_GNU_SOURCE -O1 -x c++ -o "$0" "$1" -Wl,-z,now -l:libcuda.so.1 -lcuda_plugin -L`+dir, `#include <cstdio>
		#include <sys/mman.h>
		#include <ucontext.h>
		extern "C" { int cuInit(), cuCall(void (*)()), cuLaunchKernel(), cuMemsetD32_v2(); double cuSum(double, double, double, double, double);
		  long cuWide(int, float, int, int, int, int, double, int, int, int, int, int, int, int, int, int, int, long); }
		static int status = 1;
		int main() {
		  printf("%ld %g\n", cuWide(1, 2.5, 2, 3, 4, 5, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 1L << 40), cuSum(1, 2, 3, 4, 5));
		  try { cuCall([] { throw 1; }); } catch (int) { puts("caught"); }
		  for (int i = 0; i < 200; i++) cuLaunchKernel();
		  for (int i = 0; i < 200; i++) cuLaunchKernel(), cuMemsetD32_v2();
		  ucontext_t caller, fiber; // its stack ends at a page that cannot be read
		  getcontext(&fiber);
		  fiber.uc_stack = {mmap(0, 2 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0, 1 << 16};
		  mprotect(fiber.uc_stack.ss_sp, 1 << 16, PROT_READ | PROT_WRITE);
		  fiber.uc_link = &caller;
		  makecontext(&fiber, [] { status = cuInit(); }, 0);
		  return swapcontext(&caller, &fiber) || status;
		}`)
	s := unchanged(t, []string{"LD_LIBRARY_PATH=" + dir}, program)
	require.Len(t, s.Calls, 1, "the calls after the exception are seen")
	trace, _ := launched(t, []string{"LD_LIBRARY_PATH=" + dir}, "-quiet -trace -", program)
	assert.Contains(t, trace, `"name":"cuMemsetD32","cat":"wait"`)
	assert.NotContains(t, trace, `"cat":"hold"`, "a fill that waits is not behind a full queue")
}

func TestLaunchesAndQuestionsPassThroughAfterReloadsOfThreeDrivers(t *testing.T) {
	command := []string{compile(t, "entries", "-O1 testdata/entries.cc -lstdc++ -ldl -pthread")}
	for _, name := range []string{"libcuda_a.so", "libcuda_b.so", "libcuda_c.so"} {
		command = append(command, compile(t, name, "-DDRIVER -shared -fPIC testdata/entries.cc"))
	}
	output, s := launched(t, nil, "-quiet", command...)
	assert.Equal(t, fmt.Sprint(s.Waits), output)
}

func TestAProgramWithNoGPUMapsOnePageOfTheLaunchers(t *testing.T) {
	output, _ := launched(t, nil, "-quiet -trace /dev/null", "awk", "/memfd:gpuring/ { getline; print $2 }", "/proc/self/smaps")
	assert.Equal(t, fmt.Sprintln(os.Getpagesize()/1024), output)
}

func TestNoLoaderLockIsTakenAtALookupAForkOrAnExit(t *testing.T) {
	// One thread holds the lock on the list of objects from start to end.
	program := build(t, `cc -o "$0" "$1" -ldl -pthread`, `#include <dlfcn.h>
		#include <link.h>
		#include <pthread.h>
		#include <semaphore.h>
		#include <stdlib.h>
		#include <sys/wait.h>
		#include <unistd.h>
		static sem_t held;
		static int stay(struct dl_phdr_info *i, size_t n, void *p) { for (sem_post(&held);;) pause(); }
		static void *walk(void *p) { return (void *)(long)dl_iterate_phdr(stay, 0); }
		int main(int count, char **a) {
		  void *library = dlopen(a[1], RTLD_NOW);
		  int status, (*init)(int);
		  alarm(30);
		  sem_init(&held, 0, 0);
		  pthread_create(&(pthread_t){0}, 0, walk, 0);
		  sem_wait(&held);
		  if (!library || ((init = dlsym(library, "cuInit")) && init(0))) return 1;
		  if (!fork()) alarm(30), exit(0);
		  wait(&status);
		  exit(status != 0);
		}`)
	for _, library := range []string{"libm.so.6", "libcuda.so.1"} {
		unchanged(t, []string{driver(t, native.CUDA)}, program, library)
	}
}

func TestOtherKindsOfProgramStartAlsoAsChildren(t *testing.T) {
	const hello = "#include <stdio.h>\nint main(void) { return puts(\"hello\") < 0; }\n"
	const ownOptions = "const char *__asan_default_options(void) { return \"detect_leaks=0\"; }"
	for name, c := range map[string]struct{ compiler, text, before string }{
		"AddressSanitizer":                     {"cc -fsanitize=address", hello, ""},
		"AddressSanitizer with its own":        {"cc -fsanitize=address", hello + ownOptions, ""},
		"AddressSanitizer with other settings": {"cc -fsanitize=address", hello, "ASAN_OPTIONS=detect_leaks=0"},
		"ThreadSanitizer":                      {"cc -fsanitize=thread", hello, ""},
		"gprof":                                {"cc -pg", hello, ""},
		"musl":                                 {"musl-gcc", hello, ""},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(strings.Fields(c.compiler)[0]); err != nil {
				t.Skip("needs ", c.compiler)
			}
			program := build(t, c.compiler+` -o "$0" "$1"`, c.text)
			unchanged(t, nil, "sh", "-c", `cd "$(dirname "$0")"; `+c.before+` "$0"`, program)
			output, _ := launched(t, []string{"GMON_OUT_PREFIX=" + program}, "-quiet", program)
			assert.True(t, strings.HasSuffix(output, "hello\n"), output)
		})
	}
	t.Run("32 bits", func(t *testing.T) {
		const program = "/lib32/libc.so.6" // it prints its version
		if _, err := os.Stat(program); err != nil {
			t.Skip("needs a 32-bit C library")
		}
		direct, _ := launched(t, nil, "-quiet", program)
		assert.Regexp(t, "^gpuring: .* it runs unchanged\nGNU C Library", direct)
		child, _ := launched(t, nil, "-quiet", "sh", "-c", program)
		assert.Contains(t, child, run(t, nil, program))
	})
}

func TestAChildOfAnotherUserPrintsNothing(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	temporary, err := os.MkdirTemp("", "public")
	require.NoError(t, err)
	defer func() { _ = os.RemoveAll(temporary) }()
	require.NoError(t, os.Chmod(temporary, 0o1777))
	unchanged(t, []string{"TMPDIR=" + temporary}, "setpriv", "--reuid", "65534", "echo", "hello") // the library is in a private folder
}

func TestAReadOnlyCacheFallsBack(t *testing.T) {
	needMounts(t)
	home, temporary := t.TempDir(), t.TempDir()
	odd := filepath.Join(t.TempDir(), "a b.so") // so that it is copied to the cache
	require.NoError(t, os.Symlink(library(t), odd))
	const script = `mount -t tmpfs none "$HOME" && mkdir -p "$HOME/.cache/gpuring" && mount -o remount,ro,bind "$HOME" && "$0" run -print-env`
	env := []string{"XDG_CACHE_HOME=", "HOME=" + home, "TMPDIR=" + temporary, "GPURING_PRELOAD_LIBRARY=" + odd}
	assert.Contains(t, run(t, env, "unshare", "-rm", "sh", "-c", script, gpuring(t)), "LD_PRELOAD="+temporary)
}

func TestTheDebugVariableSaysWhatWasFound(t *testing.T) {
	output, _ := launched(t, []string{driver(t, native.CUDA), "GPURING_DEBUG=1"}, "", python(t), "testdata/actor.py", "pass")
	assert.Regexp(t, `(?s)debug: python\S*: the library is loaded, and reports to the launcher\n.*libcuda.so.1 is the driver: \d+ functions are hooked`+
		`.*no hook was reached: the program loaded CUDA's driver.*GPURING_DEBUG=1`, output)
}
