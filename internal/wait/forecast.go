package wait

// forecast is when a stream's pending marks should end. Each end follows from the one
// before, so they are kept until a mark ends or an estimate moves. It is under Track.mu.
type forecast struct {
	done    uint64  // the last mark that had ended
	ends    []int64 // of that mark and the next, as far as has been asked
	lengths map[*Estimator]int64
}

// An estimate that other streams teach moves a little all the time. By less than
// this part of itself, it is taken for the same.
const sameLength = 16

func (f *forecast) holds(done uint64) bool {
	for e, then := range f.lengths {
		if now, _ := e.length(); max(now-then, then-now) > then/sameLength {
			return false
		}
	}
	return f.done == done && f.lengths != nil
}

// Predict returns when a pending mark should end. An earlier mark with no estimate is
// part of the later one's samples.
func (t *Track) Predict(seq uint64) (at int64, known bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ended, _ := t.Known(seq); ended {
		return 0, false
	}
	f, done := &t.forecast, t.done.Load()
	if !f.holds(done) {
		if clear(f.lengths); f.lengths == nil {
			f.lengths = map[*Estimator]int64{}
		}
		f.done, f.ends = done, append(f.ends[:0], t.lastEnd)
	}
	for n := uint64(len(f.ends)); n < seq-done; n++ {
		m := t.pending(done + n)
		length, _ := m.length()
		f.lengths[m.Estimator], f.ends = length, append(f.ends, max(f.ends[n-1], m.recordedAt)+length)
	}
	m := t.pending(seq)
	length, known := m.length()
	return max(f.ends[seq-done-1], m.recordedAt) + length, known
}
