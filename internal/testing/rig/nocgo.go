//go:build !cgo

package rig

const cgo = false
