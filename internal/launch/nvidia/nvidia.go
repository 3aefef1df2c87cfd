// Package nvidia asks NVIDIA's libraries what a program cannot report itself: how busy its GPUs
// are, what faults they have had, and whether cuda-checkpoint has locked it. Either library may be
// missing. Any call of theirs may hang with the driver, so none is made on a caller's goroutine,
// but for Locked's.
package nvidia

import (
	"math"
	"sync"
	"time"
	"unsafe"
)

// A GPU is sampled often at first, for short runs. NVML averages over less than that on current cards.
const (
	firstSamples = 250 * time.Millisecond
	laterSamples = time.Second
)

// Usage is what is known of a GPU.
type Usage struct {
	Index   int
	Samples int     // the next two are void if there is none
	Now     float64 // the share of the time in which it ran kernels, anyone's
	Mean    float64 // the same, since it was first asked about

	first, last time.Time
}

// Xid is a fault that the kernel's driver has reported.
type Xid struct {
	UUID      string
	Number    int
	Processes int // that were using the GPU, anyone's; very many if that is not known
}

// Monitor follows GPUs through NVML, once it is first asked about one.
type Monitor struct {
	// OnXid is called on a goroutine of the monitor's.
	OnXid func(Xid)

	start sync.Once
	mu    sync.Mutex
	usage map[string]*Usage // by UUID; nil until NVML has found it
}

// Usage starts to follow a GPU, and returns what is known of it so far.
func (m *Monitor) Usage(uuid string) (Usage, bool) {
	m.Start(false)
	m.mu.Lock()
	defer m.mu.Unlock()
	u, asked := m.usage[uuid]
	if !asked && len(m.usage) < 64 {
		m.usage[uuid] = nil
	}
	if u == nil {
		return Usage{}, false
	}
	return *u, true
}

// Start loads NVML ahead of the first question. With all, it listens for every GPU's faults at once,
// so that none is missed between a GPU's first use and that question.
func (m *Monitor) Start(all bool) {
	m.start.Do(func() {
		m.usage = map[string]*Usage{}
		go m.run(all)
	})
}

type nvml struct {
	library
	events  uintptr
	devices map[string]uintptr // that are registered for events, by UUID; 0 for one that NVML does not know
}

func (m *Monitor) run(all bool) {
	n := nvml{library: open("libnvidia-ml.so.1"), devices: map[string]uintptr{}}
	if n.call("nvmlInit_v2", 0, 0, 0) != 0 {
		return
	}
	n.call("nvmlEventSetCreate", uintptr(unsafe.Pointer(&n.events)), 0, 0)
	var device uintptr
	for i := uintptr(0); all && i < 64 && n.call("nvmlDeviceGetHandleByIndex_v2", i, uintptr(unsafe.Pointer(&device)), 0) == 0; i++ {
		var uuid [96]byte
		n.call("nvmlDeviceGetUUID", device, uintptr(unsafe.Pointer(&uuid)), uintptr(len(uuid)))
		n.device(string(uuid[:len("GPU-")+36]))
	}
	for next := time.Now(); ; {
		if !time.Now().Before(next) {
			next = time.Now().Add(m.sample(&n))
		}
		if xid, ok := n.await(time.Until(next)); ok {
			m.OnXid(xid)
		}
	}
}

func (n *nvml) device(uuid string) uintptr {
	const xidEvents = 8
	device, known := n.devices[uuid]
	if !known {
		text := append([]byte(uuid), 0)
		if n.call("nvmlDeviceGetHandleByUUID", uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(&device)), 0) == 0 && n.events != 0 {
			n.call("nvmlDeviceRegisterEvents", device, xidEvents, n.events)
		}
		n.devices[uuid] = device
	}
	return device
}

// sample returns the time to the next.
func (m *Monitor) sample(n *nvml) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	young := len(m.usage) == 0
	for uuid, before := range m.usage {
		m.mu.Unlock()
		after := n.sample(uuid, before)
		m.mu.Lock()
		m.usage[uuid], young = after, young || after != nil && time.Since(after.first) < 8*laterSamples
	}
	if young {
		return firstSamples
	}
	return laterSamples
}

func (n *nvml) sample(uuid string, before *Usage) *Usage {
	device := n.device(uuid)
	var index uint32
	if device == 0 || before == nil && n.call("nvmlDeviceGetIndex", device, uintptr(unsafe.Pointer(&index)), 0) != 0 {
		return nil
	}
	now := time.Now()
	u := Usage{Index: int(index), first: now.Add(-firstSamples), last: now.Add(-firstSamples)}
	if before != nil {
		u = *before
	}
	var percent struct{ gpu, memory uint32 }
	if n.call("nvmlDeviceGetUtilizationRates", device, uintptr(unsafe.Pointer(&percent)), 0) == 0 {
		u.Samples, u.Now = u.Samples+1, float64(percent.gpu)/100
		u.Mean, u.last = u.Mean+(u.Now-u.Mean)*now.Sub(u.last).Seconds()/now.Sub(u.first).Seconds(), now
	}
	return &u
}

// await waits for an Xid, for about so long.
func (n *nvml) await(patience time.Duration) (Xid, bool) {
	const tooSmall = 7
	var event struct {
		device     uintptr
		kind, data uint64
		_          [2]uint32
	}
	deadline := time.Now().Add(patience)
	if n.events == 0 || n.call("nvmlEventSetWait_v2", n.events, uintptr(unsafe.Pointer(&event)), uintptr(max(patience.Milliseconds(), 0)+1)) != 0 {
		time.Sleep(time.Until(deadline)) // it fails at once with no GPU registered
		return Xid{}, false
	}
	for uuid, device := range n.devices {
		if device == event.device {
			var count uint32 // given no room, it says how much is needed
			if status := n.call("nvmlDeviceGetComputeRunningProcesses_v3", device, uintptr(unsafe.Pointer(&count)), 0); status != 0 && status != tooSmall {
				count = math.MaxInt32
			}
			return Xid{uuid, int(event.data), int(count)}, true
		}
	}
	return Xid{}, false
}

var cuda = sync.OnceValue(func() library {
	driver := open("libcuda.so.1")
	driver.call("cuInit", 0, 0, 0)
	return driver
})

// Locked reports whether cuda-checkpoint has locked a process, or has moved its state off the GPU.
func Locked(pid int) bool {
	const locked, checkpointed = 1, 2
	var state int32
	return cuda().call("cuCheckpointProcessGetState", uintptr(pid), uintptr(unsafe.Pointer(&state)), 0) == 0 && (state == locked || state == checkpointed)
}
