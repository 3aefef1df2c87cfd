package library

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/testing/child"
)

func source(value int) fstest.MapFS {
	return fstest.MapFS{
		"src/a.c": {Data: []byte("#include \"a.h\"\nint f(void) { return VALUE; }")},
		"src/a.h": {Data: fmt.Appendf(nil, "#define VALUE %d", value)},
	}
}

// isolate returns the two folders that the cache may be in.
func isolate(t *testing.T) (cache, temporary string) {
	child.Need(t)
	home, tmp := t.TempDir(), t.TempDir()
	t.Setenv(Env, "")
	t.Setenv("XDG_CACHE_HOME", home)
	t.Setenv("TMPDIR", tmp)
	return filepath.Join(home, "gpuring"), filepath.Join(tmp, fmt.Sprint("gpuring-", os.Geteuid()))
}

func find(t *testing.T, value int) string {
	t.Helper()
	path, err := Find(source(value))
	require.NoError(t, err)
	require.NoError(t, check(path))
	return path
}

func TestCompilesOnceForEachSource(t *testing.T) {
	cache, _ := isolate(t)
	var first sync.WaitGroup
	for range 3 {
		first.Go(func() {
			_, err := Find(source(1))
			assert.NoError(t, err)
		})
	}
	first.Wait()
	entries, err := os.ReadDir(cache)
	require.NoError(t, err)
	require.Len(t, entries, 1)
	info, err := os.Stat(cache)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o700), info.Mode().Perm())

	t.Setenv("CC", "no-such-compiler")
	path := find(t, 1)
	_, err = Find(source(2))
	require.ErrorContains(t, err, "install a C compiler")
	require.ErrorContains(t, err, "no-such-compiler")

	t.Setenv("CC", "cc -g")
	require.NoError(t, os.Truncate(path, 2000))
	require.Equal(t, path, find(t, 1), "a damaged one is made again")
}

func TestCacheIsNeverWhereOthersCanWrite(t *testing.T) {
	cache, temporary := isolate(t)
	require.NoError(t, os.Mkdir(cache, 0o700))
	require.NoError(t, os.Chmod(cache, 0o777))
	require.Equal(t, temporary, filepath.Dir(filepath.Dir(find(t, 1))))

	require.NoError(t, os.RemoveAll(temporary))
	require.NoError(t, os.Symlink(t.TempDir(), temporary))
	_, err := Find(source(1))
	require.ErrorContains(t, err, "set XDG_CACHE_HOME")
}

func TestPathThatTheLoaderWouldSplitIsCopied(t *testing.T) {
	cache, _ := isolate(t)
	for i, name := range []string{"my tools", "a:b", "$ORIGIN"} {
		odd := filepath.Join(t.TempDir(), name+".so")
		require.NoError(t, os.Rename(find(t, i), odd))
		t.Setenv(Env, odd)
		require.Equal(t, cache, filepath.Dir(filepath.Dir(find(t, i))))
		t.Setenv(Env, "")
	}
}

func TestNamedFileMustBeALibrary(t *testing.T) {
	for _, path := range []string{"absent.so", ".", "library.go"} {
		t.Setenv(Env, path)
		_, err := Find(source(1))
		require.ErrorContains(t, err, Env+" names no usable library")
		require.ErrorContains(t, err, path)
	}
}
