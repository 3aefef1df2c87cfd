// Package dump has CUDA's driver write core dumps of the GPU, and names the kernels in one.
package dump

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

// Folder holds the dumps of one run. Only the user can enter it, since a dump can hold their data.
type Folder string

// New makes a folder inside parent, which is made too if need be.
func New(parent string) (Folder, error) {
	parent, err := filepath.Abs(parent)
	if strings.ContainsAny(parent, "%|") {
		return "", errs.New(gpuring.ErrInvalid, "-dump %q: the driver gives %% and | a meaning in a path, so choose one without", parent)
	}
	if err == nil {
		err = os.MkdirAll(parent, 0o700)
	}
	var path string
	if err == nil {
		path, err = os.MkdirTemp(parent, "gpuring-")
	}
	if err != nil {
		return "", errs.New(gpuring.ErrIO, "cannot write in the -dump folder: %w", err)
	}
	return Folder(path), nil
}

// Env returns the variables that switch dumps on. They replace the user's own flags, of which
// skip_abort must never be set: with it, a synchronisation succeeds after a fault.
func (f Folder) Env() []string {
	return []string{
		"CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1", "CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1",
		"CUDA_COREDUMP_GENERATION_FLAGS=skip_global_memory,skip_shared_memory,skip_local_memory,skip_constbank_memory",
		"CUDA_COREDUMP_FILE=" + string(f) + "/%p.cudacore", "CUDA_COREDUMP_PIPE=" + string(f) + "/%p.pipe",
	}
}

// Path returns where a process's dump is written.
func (f Folder) Path(pid int) string { return fmt.Sprintf("%s/%d.cudacore", f, pid) }

// Has reports whether the driver has begun a dump of a process.
func (f Folder) Has(pid int) bool {
	_, err := os.Lstat(f.Path(pid))
	return f != "" && err == nil
}

// Trigger asks a process's driver for a dump, which ends its use of the GPU.
func (f Folder) Trigger(pid int) error {
	pipe, err := os.OpenFile(fmt.Sprintf("%s/%d.pipe", f, pid), os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	_, err = pipe.WriteString("\n")
	return errors.Join(err, pipe.Close())
}

// Tidy removes all but the dumps, and the folder if there is none.
func (f Folder) Tidy() {
	entries, _ := os.ReadDir(string(f)) // none, for no folder
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			_ = os.Remove(filepath.Join(string(f), entry.Name()))
		}
	}
	_ = os.Remove(string(f))
}

// Grid is a kernel that was on the GPU.
type Grid struct {
	Name  string    `json:"name"`
	Grid  [3]uint32 `json:"grid"`
	Block [3]uint32 `json:"block"`
}

// gridEntry is the start of a row in a dump's table of grids.
type gridEntry struct {
	_           [3]uint64
	Entry       uint64 // the address of the kernel's first instruction
	_           [40]byte
	Grid, Block [3]uint32
}

// Read returns the kernels that were running when a process's dump was written.
func (f Folder) Read(pid int) (grids []Grid, err error) {
	defer func() {
		if problem := recover(); problem != nil { // debug/elf does not promise to survive any file
			grids, err = nil, fmt.Errorf("%v", problem)
		}
	}()
	_ = os.Chmod(f.Path(pid), 0o600)
	file, err := elf.Open(f.Path(pid))
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()

	names := map[uint64]string{}
	var entries []gridEntry
	for _, section := range file.Sections {
		isTable := strings.Contains(section.Name, ".gridtbl") && section.Entsize > 0
		if !isTable && !strings.Contains(section.Name, ".relfimg") {
			continue
		}
		data, err := section.Data()
		if err != nil {
			return nil, err
		}
		if !isTable {
			addFunctions(names, data)
			continue
		}
		for row := range slices.Chunk(data, int(section.Entsize)) {
			var entry gridEntry
			if _, err := binary.Decode(row, binary.LittleEndian, &entry); err != nil {
				return nil, fmt.Errorf("its table of grids: %w", err)
			}
			entries = append(entries, entry)
		}
	}
	for _, e := range entries {
		name, known := names[e.Entry]
		if !known {
			name = fmt.Sprintf("the kernel at %#x", e.Entry)
		}
		if grid := (Grid{shared.Readable(name), e.Grid, e.Block}); !slices.Contains(grids, grid) {
			grids = append(grids, grid)
		}
	}
	if len(grids) == 0 {
		return nil, errors.New("no kernel was running")
	}
	return grids, nil
}

// addFunctions reads a module as it was loaded, which is an ELF file of its own.
func addFunctions(names map[uint64]string, image []byte) {
	const versionAt = 20 // CUDA keeps a version of its own there, which debug/elf would refuse
	if len(image) > versionAt+4 {
		binary.LittleEndian.PutUint32(image[versionAt:], uint32(elf.EV_CURRENT))
	}
	module, err := elf.NewFile(bytes.NewReader(image))
	if err != nil {
		return
	}
	symbols, _ := module.Symbols()
	for _, symbol := range symbols {
		if elf.ST_TYPE(symbol.Info) == elf.STT_FUNC {
			names[symbol.Value] = symbol.Name
		}
	}
}
