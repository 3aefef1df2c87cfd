// Package standin builds stand-ins for the CUDA and HIP libraries, so that the
// code that calls a vendor's library is tested where there is no GPU.
//
// A stand-in exports what package native binds, and has two devices. A thread
// runs each stream in order, and an enqueue blocks at 1,021 pending operations.
// Contexts, the capture rules and faults follow the vendors' documents. Every
// module holds the kernels of package kernels, whatever its image, so
// GPURING_HIP_KERNELS may name any file that is not empty. Freeing memory waits
// for the context's work, and freed memory cannot be read.
//
// CUDA's syncs, frees, pageable copies and module loads spin, yield or block as the context's
// flags say, and a launch behind a full queue always yields. To yield is to call libc's
// sched_yield between looks; with STANDIN_NEVER_YIELDS set, those waits spin instead.
//
// CUDA's calls block as the real driver's were seen to. While one thread waits
//
//	in a free                    cuEventCreate, cuEventRecord and cuCtxRecordEvent block
//	in a pageable copy           cuEventCreate, and cuEventRecord on that stream
//	for room in a full queue     cuEventCreate, and cuEventRecord and cuStreamQuery on that stream
//
// A query or sync of its default stream covers the blocking streams, and only a record there
// orders them. A record on a blocking stream falls behind the default stream's work.
//
// HIP's has the worst of ROCm 6.2 to 7, as read from their source: destroying a
// stream waits for it; a query or sync of an event breaks a capture on the event's
// stream, and is a violation once that stream is destroyed; a sync keeps other
// calls off its event, and spins unless the blocking flag stands alone; and after
// a fault every call fails.
//
// It does not model hardware queues or captures that span streams. A stand-in
// shows that the calls are made as documented, and says nothing about a real
// driver or about speed.
package standin

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/errs"
)

//go:embed csrc
var sources embed.FS

// Copies outlive their tests, so a process's first Build removes those older than this.
const copyLifetime = time.Hour

var buildMu sync.Mutex

// Build returns the path of a fresh copy of a vendor's stand-in, which shares no
// state with any other. The symbols in without are left out, as in an older
// library. Any goroutine may call it. It compiles with $CC or cc, once for each
// version of the sources, and fails with ErrUnsupported if that fails.
func Build(v native.Vendor, without ...string) (libraryPath string, err error) {
	if v != native.CUDA && v != native.HIP {
		return "", errs.New(gpuring.ErrInvalid, "unknown %v", v)
	}
	buildMu.Lock()
	defer buildMu.Unlock()
	dir, err := cacheDir()
	if err == nil {
		libraryPath, err = compile(dir, v, without)
	}
	if err == nil {
		libraryPath, err = freshCopy(libraryPath)
	}
	if gpuring.CodeOf(err) == gpuring.ErrInternal {
		return "", errs.New(gpuring.ErrIO, "building the %v stand-in: %w", v, err)
	}
	return libraryPath, err
}

var cacheDir = sync.OnceValues(func() (string, error) {
	if base, err := os.UserCacheDir(); err == nil {
		if dir := filepath.Join(base, "gpuring-standin"); os.MkdirAll(dir, 0o700) == nil {
			removeOldCopies(dir)
			return dir, nil
		}
	}
	return os.MkdirTemp("", "gpuring-standin-")
})

func compile(dir string, v native.Vendor, without []string) (string, error) {
	command := strings.Fields(os.Getenv("CC"))
	if len(command) == 0 {
		command = []string{"cc"}
	}
	command = append(command, "-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-fno-strict-aliasing", "-fPIC", "-shared",
		"-pthread", "-fvisibility=hidden", fmt.Sprintf("-DHIP=%d", v), "-o", "out.so", "core.c", "stream.c", "api.c", v.String()+".c")
	if v == native.CUDA { // like the driver, it hands out and calls its own functions, whatever is preloaded
		command = append(command, "-Wl,-Bsymbolic", "runtime.c", "lookup.c")
	}
	for _, symbol := range without {
		command = append(command, fmt.Sprintf("-D%s=absent_%[1]s", symbol))
	}

	files, _ := fs.Sub(sources, "csrc") // embedded, so none of this can fail
	names, _ := fs.Glob(files, "*")
	key := fmt.Append(nil, runtime.GOARCH, command)
	for _, name := range names {
		text, _ := fs.ReadFile(files, name)
		key = append(key, text...)
	}
	sum := sha256.Sum256(key)
	library := filepath.Join(dir, fmt.Sprintf("%v-%x.so", v, sum[:8]))
	if _, err := os.Stat(library); err == nil {
		return library, nil
	}

	// Other test processes may be building too: the rename publishes a whole file.
	work, err := os.MkdirTemp(dir, "work-")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(work) }()
	if err := os.CopyFS(work, files); err != nil {
		return "", err
	}
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir = work
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", errs.New(gpuring.ErrUnsupported, "compiling the %v stand-in with %s: %w\n%s", v, command[0], err, out)
	}
	return library, os.Rename(filepath.Join(work, "out.so"), library)
}

func removeOldCopies(dir string) {
	entries, _ := os.ReadDir(dir) // tidying may fail
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "copy-") {
			continue
		}
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > copyLifetime {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}

// freshCopy copies because the loader takes a link to be the same library.
func freshCopy(library string) (string, error) {
	image, err := os.ReadFile(library)
	if err != nil {
		return "", err
	}
	file, err := os.CreateTemp(filepath.Dir(library), "copy-*-"+filepath.Base(library))
	if err != nil {
		return "", err
	}
	if _, err := file.Write(image); err != nil {
		_ = file.Close()
		return "", err
	}
	return file.Name(), file.Close()
}
