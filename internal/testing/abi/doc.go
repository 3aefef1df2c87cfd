// Package abi checks what package native declares, and the test kernels,
// against the vendors' real headers, libraries and assembler. Its tests are
// behind the build tag abi; run.sh fetches what they need and runs them.
package abi
