//go:build cgo

package native_test

import (
	"testing"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// BenchmarkCalls times the calls of a wait, on an idle stream.
func BenchmarkCalls(b *testing.B) {
	for _, target := range libraries() {
		library := ""
		if !target.real {
			library = must(standin.Build(target.vendor))
			must(standin.Control(library))
		}
		d := must(native.Open(target.vendor, library, 0))
		s, e, adopted := must(d.NewStream()), must(d.NewEvent(driver.PlainEvent)), must(d.Adopt(0))
		for _, c := range []struct {
			name string
			call func() error
		}{
			{"Record", func() error { return d.Record(s, e, 0, 0) }},
			{"Query", func() error { return second(d.Query(e)) }},
			{"Check", func() error { return d.Check(adopted) }},
		} {
			b.Run(target.name+"/"+c.name, func(b *testing.B) {
				for b.Loop() {
					must(0, c.call())
				}
			})
		}
	}
}
