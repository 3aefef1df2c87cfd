// Package preload carries the C source of the library that gpuring run puts into a
// program, so that a command built by go install can compile it. It is no part of the API.
package preload

import "embed"

// Source has the files, in a folder "src".
//
//go:embed src
var Source embed.FS
