#include "textflag.h"

// func Pause()
TEXT ·Pause(SB), NOSPLIT, $0-0
	PAUSE
	RET

// func cpuid(leaf uint32) (eax, ecx uint32)
TEXT ·cpuid(SB), NOSPLIT, $0-16
	MOVL leaf+0(FP), AX
	XORL CX, CX
	CPUID
	MOVL AX, eax+8(FP)
	MOVL CX, ecx+12(FP)
	RET

// Each park arms the monitor and then reads the word, so that a store is either
// seen by the read or ends the wait.

// func parkUMWAIT(word *uint64, seen, ticks uint64)
TEXT ·parkUMWAIT(SB), NOSPLIT, $0-24
	MOVQ word+0(FP), DI
	MOVQ seen+8(FP), SI
	BYTE $0xf3; BYTE $0x0f; BYTE $0xae; BYTE $0xf7 // UMONITOR DI
	CMPQ SI, (DI)
	JNE  done
	RDTSC
	SHLQ $32, DX
	ORQ  DX, AX
	ADDQ ticks+16(FP), AX
	MOVQ AX, DX
	SHRQ $32, DX                                   // the deadline is in DX:AX
	MOVL $1, CX                                    // C0.1, the state that wakes faster
	BYTE $0xf2; BYTE $0x0f; BYTE $0xae; BYTE $0xf1 // UMWAIT CX

done:
	RET

// func parkMWAITX(word *uint64, seen, ticks uint64)
TEXT ·parkMWAITX(SB), NOSPLIT, $0-24
	MOVQ word+0(FP), AX
	MOVQ seen+8(FP), SI
	XORL CX, CX
	XORL DX, DX
	BYTE $0x0f; BYTE $0x01; BYTE $0xfa // MONITORX
	CMPQ SI, (AX)
	JNE  done
	MOVQ ticks+16(FP), BX
	MOVL $0xf0, AX                     // stay in C0, which wakes faster
	MOVL $2, CX                        // BX is a timeout
	BYTE $0x0f; BYTE $0x01; BYTE $0xfb // MWAITX

done:
	RET
