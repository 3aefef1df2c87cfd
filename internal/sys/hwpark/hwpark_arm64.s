#include "textflag.h"

// func Pause()
TEXT ·Pause(SB), NOSPLIT, $0-0
	ISB $15
	RET

// func parkWFE(word *uint64, seen uint64)
TEXT ·parkWFE(SB), NOSPLIT, $0-16
	MOVD word+0(FP), R0
	MOVD seen+8(FP), R1

	// Use up any stale event, which would end the real wait at once.
	SEVL
	WFE

	// The exclusive load arms the monitor and reads the word in one step. A
	// store by anyone else clears the monitor, which is an event.
	LDXR (R0), R2
	CMP  R1, R2
	BNE  done
	WFE

done:
	CLREX
	RET
