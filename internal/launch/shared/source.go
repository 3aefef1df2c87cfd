//go:build ignore

// This is the input from which go generate makes layout.go.

package shared

// #include "../../../preload/src/layout.h"
import "C"

const (
	magic        = C.SHARED_MAGIC
	MaxProcesses = C.SHARED_PROCESSES
	kernelsFrom  = C.SHARED_KERNELS_FROM
	MaxThreads   = C.SHARED_THREADS

	SeenLoaded   = C.SEEN_LOADED
	SeenDriver   = C.SEEN_DRIVER
	SeenHook     = C.SEEN_HOOK
	SeenHIP      = C.SEEN_HIP
	SeenFull     = C.SEEN_FULL
	SeenBlocking = C.SEEN_BLOCKING
	SeenYield    = C.SEEN_YIELD
	SeenUnhooked = C.SEEN_UNHOOKED

	nameCall   = C.NAME_CALL
	NameGPU    = C.NAME_GPU
	nameKernel = C.NAME_KERNEL
	nameGraph  = C.NAME_GRAPH

	CallName       = C.CALL_NAME
	CallMayCompile = C.CALL_MAY_COMPILE

	TraceWait  = C.TRACE_WAIT
	TraceHold  = C.TRACE_HOLD
	TraceSleep = C.TRACE_SLEEP
	TraceLooks = C.TRACE_LOOKS
)

type (
	name    C.struct_shared_name
	Totals  C.struct_shared_totals
	Fault   C.struct_shared_fault
	Process C.struct_shared_process
	Thread  C.struct_shared_thread
	Span    C.struct_shared_trace
	Header  C.struct_shared
)
