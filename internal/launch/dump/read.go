package dump

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gpuring/gpuring/internal/launch/shared"
)

// Grid is a kernel that was on the GPU. The last threads of a short one may end before their
// fault is noticed, and its shape is then all zeroes.
type Grid struct {
	Name  string    `json:"name"`
	Grid  [3]uint32 `json:"grid"`
	Block [3]uint32 `json:"block"`
}

// The starts of a row in a dump's tables of grids and of multiprocessors.
type (
	gridRow struct {
		_           [3]uint64
		Entry       uint64 // the address of the kernel's first instruction
		_           [40]byte
		Grid, Block [3]uint32
	}
	processorRow struct {
		_       [3]uint32
		Faulted uint32
		FaultAt uint64 // the instruction's address
	}
)

// Read returns the kernel that faulted, by a process's dump, or else those that were running.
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

	var functions []elf.Symbol
	var running []gridRow
	var processors []processorRow
	for _, section := range file.Sections {
		switch {
		case strings.Contains(section.Name, ".relfimg"):
			functions = append(functions, functionsOf(section)...)
		case strings.Contains(section.Name, ".gridtbl"):
			running = append(running, rows[gridRow](section)...)
		case strings.Contains(section.Name, ".smtbl"):
			processors = append(processors, rows[processorRow](section)...)
		}
	}
	// A kernel's range takes in the functions that it calls, so the widest is the kernel.
	nameAt := func(address uint64) string {
		found := elf.Symbol{Name: fmt.Sprintf("the kernel at %#x", address)}
		for _, f := range functions {
			if address-f.Value < f.Size && f.Size > found.Size {
				found = f
			}
		}
		return shared.Readable(found.Name)
	}
	for _, row := range running {
		if grid := (Grid{nameAt(row.Entry), row.Grid, row.Block}); !slices.Contains(grids, grid) {
			grids = append(grids, grid)
		}
	}
	if i := slices.IndexFunc(processors, func(p processorRow) bool { return p.Faulted != 0 }); i >= 0 {
		name := nameAt(processors[i].FaultAt)
		if j := slices.IndexFunc(grids, func(g Grid) bool { return g.Name == name }); j >= 0 {
			return grids[j : j+1], nil
		}
		return []Grid{{Name: name}}, nil
	}
	if len(grids) == 0 {
		return nil, errors.New("no kernel was running")
	}
	return grids, nil
}

// rows returns none of a table that is cut short, or is an older driver's and too narrow.
func rows[T any](table *elf.Section) (all []T) {
	data, _ := table.Data()
	for text := range slices.Chunk(data, max(int(table.Entsize), 1)) {
		var row T
		if _, err := binary.Decode(text, binary.LittleEndian, &row); err != nil {
			return nil
		}
		all = append(all, row)
	}
	return all
}

// functionsOf reads a module as it was loaded, which is an ELF file of its own.
func functionsOf(section *elf.Section) []elf.Symbol {
	const versionAt = 20 // CUDA keeps a version of its own there, which debug/elf would refuse
	image, _ := section.Data()
	if len(image) > versionAt+4 {
		binary.LittleEndian.PutUint32(image[versionAt:], uint32(elf.EV_CURRENT))
	}
	module, err := elf.NewFile(bytes.NewReader(image))
	if err != nil {
		return nil
	}
	symbols, _ := module.Symbols()
	return slices.DeleteFunc(symbols, func(s elf.Symbol) bool { return elf.ST_TYPE(s.Info) != elf.STT_FUNC })
}
