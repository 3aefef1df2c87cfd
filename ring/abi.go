package ring

// The kernel's binary interface, as far as this package uses it.

const (
	setupSubmitAll    = 1 << 7
	setupCoopTaskRun  = 1 << 8
	setupTaskRunFlag  = 1 << 9
	setupSingleIssuer = 1 << 12
	setupDeferTaskRun = 1 << 13

	featSingleMmap = 1 << 0
	featNoDrop     = 1 << 1
	featExtArg     = 1 << 8
	featNoIOWait   = 1 << 17

	enterGetEvents = 1 << 0
	enterExtArg    = 1 << 3
	enterNoIOWait  = 1 << 7

	sqOverflow = 1 << 1
	sqTaskRun  = 1 << 2

	sqeAsync = 1 << 4
	cqeMore  = 1 << 1

	offsetRings = 0
	offsetSQEs  = 0x10000000

	registerProbe  = 8
	probeSupported = 1 << 0

	pollMultishot = 1 << 0

	futexU32      = 2
	futexPrivate  = 128
	futexMatchAny = 0xffffffff

	currentPosition = ^uint64(0)
	maxEntries      = 32768
)

const (
	opNop       = 0
	opPoll      = 6
	opTimeout   = 11
	opAccept    = 13
	opCancel    = 14
	opRead      = 22
	opWrite     = 23
	opSend      = 26
	opFutexWait = 51
)

type sqe struct {
	opcode   uint8
	flags    uint8
	_        uint16
	fd       int32
	off      uint64
	addr     uint64
	len      uint32
	opFlags  uint32
	userData uint64
	_        uint64
	addr3    uint64
	_        uint64
}

type cqe struct {
	userData uint64
	res      int32
	flags    uint32
}

type params struct {
	sqEntries, cqEntries uint32
	flags                uint32
	_                    [2]uint32
	features             uint32
	_                    [4]uint32
	sq                   struct {
		head, tail, _, _, flags, _, array, _ uint32
		_                                    uint64
	}
	cq struct {
		head, tail, _, _, _, cqes, _, _ uint32
		_                               uint64
	}
}

type waitArg struct {
	_       [2]uint64
	timeout uint64 // the address of a timespec, or 0
}

type probe struct {
	_   [2]uint64
	ops [256]struct {
		_     uint16
		flags uint16
		_     uint32
	}
}
