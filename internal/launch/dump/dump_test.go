package dump

import (
	"debug/elf"
	"encoding/binary"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

type section struct {
	name string
	kind elf.SectionType
	rows []any
}

func bytesOf(values ...any) (all []byte) {
	for _, value := range values {
		all, _ = binary.Append(all, binary.LittleEndian, value)
	}
	return all
}

// file lays out an ELF file. A section's link is the next one.
func file(version uint32, sections ...section) []byte {
	const headerSize = 64
	names, headers := []byte{0}, []any{elf.Section64{}}
	var body []byte
	for i, s := range append(sections, section{name: "names", kind: elf.SHT_STRTAB}) {
		header := elf.Section64{Name: uint32(len(names)), Type: uint32(s.kind), Off: uint64(headerSize + len(body))}
		names = append(append(names, s.name...), 0)
		data := names
		if i < len(sections) {
			data, header.Link, header.Entsize = bytesOf(s.rows...), uint32(i+2), uint64(binary.Size(s.rows[0]))
		}
		header.Size = uint64(len(data))
		body, headers = append(body, data...), append(headers, header)
	}
	return bytesOf(elf.Header64{
		Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Version: version, Shoff: uint64(headerSize + len(body)),
		Shentsize: 64, Shnum: uint16(len(headers)), Shstrndx: uint16(len(headers) - 1),
	}, body, bytesOf(headers...))
}

func TestADumpNamesTheKernel(t *testing.T) {
	function := func(name uint32, at, size uint64) any {
		return elf.Sym64{Name: name, Info: elf.ST_INFO(elf.STB_GLOBAL, elf.STT_FUNC), Value: at, Size: size}
	}
	module := section{".cudbg.relfimg.dev0.ctx0", elf.SHT_LOUSER, []any{file(130,
		section{".symtab", elf.SHT_SYMTAB, []any{elf.Sym64{}, function(1, 0x1000, 0x100), function(16, 0x2080, 0x10), function(11, 0x2000, 0x100)}},
		section{".strtab", elf.SHT_STRTAB, []any{[]byte("\x00_Z4loopPf\x00scan\x00inner\x00")}},
	)}}
	loop, scan := Grid{"loop", [3]uint32{7, 1, 1}, [3]uint32{32, 2, 1}}, Grid{"scan", [3]uint32{1, 1, 1}, [3]uint32{1, 1, 1}}
	looping := gridRow{Entry: 0x1000, Grid: loop.Grid, Block: loop.Block}
	both := section{".cudbg.gridtbl.dev0", elf.SHT_LOUSER, []any{looping, looping, gridRow{Entry: 0x2000, Grid: scan.Grid, Block: scan.Block}}}
	healthy := section{".cudbg.smtbl.dev0", elf.SHT_LOUSER, []any{processorRow{}}}
	faulted := section{".cudbg.smtbl.dev0", elf.SHT_LOUSER, []any{processorRow{}, processorRow{Faulted: 1, FaultAt: 0x2088}}}

	folder := Folder(t.TempDir())
	read := func(dump []byte) ([]Grid, error) {
		require.NoError(t, os.WriteFile(folder.Path(1), dump, 0o600))
		return folder.Read(1)
	}
	for _, c := range []struct {
		sections []section
		want     []Grid
	}{
		{[]section{module, both, healthy}, []Grid{loop, scan}},
		{[]section{module, both, faulted}, []Grid{scan}},
		{[]section{module, faulted}, []Grid{{Name: "scan"}}},
	} {
		got, err := read(file(1, c.sections...))
		require.NoError(t, err)
		require.Equal(t, c.want, got)
	}
	whole := file(1, module, both)
	for _, bad := range [][]byte{file(1, module, healthy), whole[:len(whole)/2], nil} {
		_, err := read(bad)
		require.Error(t, err)
	}
}
