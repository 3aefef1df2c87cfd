// Package abi checks what package native declares, and the test kernels,
// against the vendors' real headers, libraries and assembler. Its tests are
// behind the build tag abi; run.sh fetches what they need and runs them.
//
// Each row of internal/driver/native/symbols.h is checked, and so is that a wrong
// row is caught. CUDA 11 and HIP 7 are not among the references:
//
//	types, constants, signatures  the CUDA 13.2 and HIP 5.2 headers
//	symbol names                  the CUDA 12.0 and 13.2 stubs; the HIP 5.2 and 6.3 libraries
//	Open with no device           the CUDA stubs; the HIP 6.3 library
//	the test kernels' PTX         ptxas 12.0 and 13.2
//	the preload library's hooks   the CUDA drivers 575 and 590
package abi
