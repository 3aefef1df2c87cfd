package predict

// maxRowCounts is how many counts of rows a point remembers the length of.
const maxRowCounts = 32

// rowTable says how the length of a point's work depends on its rows.
type rowTable struct {
	clock   int64
	count   int
	entries [maxRowCounts]rowEntry
}

type rowEntry struct {
	rows         int
	length, used int64
}

// length returns the length for a count, or 0. That of a count not seen before
// lies on the line through its neighbours, or else through the least and the
// greatest count.
func (t *rowTable) length(rows int) int64 {
	if t.count == 0 {
		return 0
	}
	var below, above *rowEntry
	least, most := &t.entries[0], &t.entries[0]
	for i := range t.count {
		e := &t.entries[i]
		switch {
		case e.rows == rows:
			return e.length
		case e.rows < rows && (below == nil || e.rows > below.rows):
			below = e
		case e.rows > rows && (above == nil || e.rows < above.rows):
			above = e
		}
		if e.rows < least.rows {
			least = e
		} else if e.rows > most.rows {
			most = e
		}
	}
	if least == most {
		return least.length
	}
	if below == nil || above == nil {
		below, above = least, most
	}
	slope := float64(above.length-below.length) / float64(above.rows-below.rows)
	return int64(min(max(float64(below.length)+slope*float64(rows-below.rows), 1), float64(MaxExpect)))
}

// learn notes a wait's length, if need be in place of the count used longest ago.
func (t *rowTable) learn(l *lesson) {
	t.clock++
	length := max(l.end-l.start, 1)
	oldest := &t.entries[0]
	for i := range t.count {
		e := &t.entries[i]
		if e.rows == l.rows {
			if abs(length-e.length) <= 2*leastReach+length/128 { // noise, not a change
				length = (length + e.length) / 2
			}
			e.length, e.used = length, t.clock
			return
		}
		if e.used < oldest.used {
			oldest = e
		}
	}
	if t.count < maxRowCounts {
		oldest = &t.entries[t.count]
		t.count++
	}
	*oldest = rowEntry{l.rows, length, t.clock}
}
