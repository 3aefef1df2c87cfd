//go:build cgo

package rig

const cgo = true
