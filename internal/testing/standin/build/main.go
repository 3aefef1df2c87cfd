// Command build writes the stand-in driver libraries into a directory, under the
// vendors' own file names, for tests in C and Python:
//
//	go run ./internal/testing/standin/build DIR
//
// Set GPURING_CUDA_LIBRARY and GPURING_HIP_LIBRARY to the two paths that it
// prints, or LD_LIBRARY_PATH to DIR.
package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: build DIR")
		os.Exit(2)
	}
	for v, name := range [...]string{native.CUDA: "libcuda.so.1", native.HIP: "libamdhip64.so.7"} {
		path := filepath.Join(os.Args[1], name)
		if err := write(native.Vendor(v), path); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		fmt.Println(path)
	}
}

func write(v native.Vendor, path string) error {
	built, err := standin.Build(v)
	if err != nil {
		return err
	}
	image, err := os.ReadFile(built)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(path) // writing over it would crash a process that has it loaded
	return os.WriteFile(path, image, 0o644)
}
