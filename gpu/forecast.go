package gpu

// forecast is when a stream's pending marks should end. Each end follows from the one
// before, so they are kept until a mark ends or an estimate moves. It is under Stream.mu.
type forecast struct {
	done    uint64  // the last mark that had ended
	ends    []int64 // of that mark and the next, as far as has been asked
	lengths map[*estimator]int64
}

// An estimate that other streams teach moves a little all the time. By less than
// this part of itself, it is taken for the same.
const sameLength = 16

func (e *estimator) length() (ns int64, known bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.estimate.Length(&e.band)
}

func (f *forecast) holds(done uint64) bool {
	for e, then := range f.lengths {
		if now, _ := e.length(); max(now-then, then-now) > then/sameLength {
			return false
		}
	}
	return f.done == done && f.lengths != nil
}

// predict returns when a pending mark should end. An earlier mark with no estimate is
// part of the later one's samples.
func (s *Stream) predict(seq uint64) (at int64, known bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ended, _ := s.result(seq); ended {
		return 0, false
	}
	f, done := &s.forecast, s.done.Load()
	if !f.holds(done) {
		if clear(f.lengths); f.lengths == nil {
			f.lengths = map[*estimator]int64{}
		}
		f.done, f.ends = done, append(f.ends[:0], s.lastEnd)
	}
	for n := uint64(len(f.ends)); n < seq-done; n++ {
		m := s.pending(done + n)
		length, _ := m.estimator.length()
		f.lengths[m.estimator], f.ends = length, append(f.ends, max(f.ends[n-1], m.recordedAt)+length)
	}
	m := s.pending(seq)
	length, known := m.estimator.length()
	return max(f.ends[seq-done-1], m.recordedAt) + length, known
}
