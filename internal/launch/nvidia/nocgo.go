//go:build !cgo

package nvidia

type library struct{}

func open(string) library { return library{} }

func (library) call(string, uintptr, uintptr, uintptr) int { return -1 }
