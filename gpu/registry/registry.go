// Package registry lets a running server change its devices and plans.
//
// A Registry publishes immutable snapshots of named entries. Request code holds
// a Handle, and asks it for an entry once per request. Whatever began on an entry
// ends on it, since an edit makes new entries and never touches a device: the
// caller closes a removed one when its work has drained.
//
// Names are compared by their letters and digits alone, in any case, so "GPU-0"
// and "gpu0" are one name. Any goroutine may call anything here.
package registry

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/plan"
)

// maxEntries is the most entries that a registry holds.
const maxEntries = 1024

const maxName = 256

// Registry is a set of named entries. The zero value is empty and ready to use.
type Registry struct {
	current atomic.Pointer[Snapshot] // nil before the first edit
	editing sync.Mutex
}

// Snapshot is a registry as it was at one epoch. It never changes.
type Snapshot struct {
	epoch   uint64
	entries map[string]*Entry // by key
}

// Snapshot returns the latest snapshot. It never blocks.
func (r *Registry) Snapshot() *Snapshot { return cmp.Or(r.current.Load(), &Snapshot{}) }

// Epoch counts the calls of Apply that led to s.
func (s *Snapshot) Epoch() uint64 { return s.epoch }

// Entries returns the entries in the order of their names.
func (s *Snapshot) Entries() []*Entry {
	return slices.SortedFunc(maps.Values(s.entries), func(a, b *Entry) int { return cmp.Compare(a.key, b.key) })
}

// Entry returns the entry of that name. It fails with gpuring.ErrNoEntry, or with
// gpuring.ErrInvalid for text that cannot be a name.
func (s *Snapshot) Entry(name string) (*Entry, error) {
	key, err := keyOf(name)
	if err != nil {
		return nil, err
	}
	if e := s.entries[key]; e != nil {
		return e, nil
	}
	return nil, errs.New(gpuring.ErrNoEntry, "the registry has no entry %q", name)
}

func keyOf(name string) (string, error) {
	if len(name) > maxName {
		return "", errs.New(gpuring.ErrInvalid, "an entry's name has %d bytes, and the most is %d", len(name), maxName)
	}
	key := typed.Word(name)
	if key == "" {
		return "", errs.New(gpuring.ErrInvalid, "%q cannot be an entry's name: it needs a letter or a digit", name)
	}
	return key, nil
}

// Edit is one change, for Apply.
type Edit struct{ apply func(draft *Snapshot) error }

// Add adds an entry. A name that is taken gives gpuring.ErrInvalid, and one entry
// more than 1,024 gives gpuring.ErrLimit.
func Add(name string, spec Spec) Edit {
	return Edit{func(draft *Snapshot) error {
		if old, _ := draft.Entry(name); old != nil {
			return errs.New(gpuring.ErrInvalid, "the name %q is taken by entry %q", name, old.name)
		}
		if len(draft.entries) >= maxEntries {
			return errs.New(gpuring.ErrLimit, "entry %q is refused: the registry has %d, which is the most", name, maxEntries)
		}
		return draft.put(newEntry(name, spec))
	}}
}

// Replace gives a name a new entry, which inherits nothing from the old one.
func Replace(name string, spec Spec) Edit {
	return change(name, func(draft *Snapshot, old *Entry) error { return draft.put(newEntry(old.name, spec)) })
}

// Remove removes an entry, and leaves its device open.
func Remove(name string) Edit {
	return change(name, func(draft *Snapshot, old *Entry) error {
		delete(draft.entries, old.key)
		return nil
	})
}

// SetPlan sets the plan of one point of an entry. Its other points keep what
// they have learnt, and so does this one if it has that plan already.
func SetPlan(name, point string, p plan.Plan) Edit {
	return change(name, func(draft *Snapshot, old *Entry) error {
		if now, ok := old.plans[point]; ok && now == p {
			return nil
		}
		e := *old
		e.plans, e.points = maps.Clone(old.plans), maps.Clone(old.points)
		return draft.put(&e, e.setPlan(point, p))
	})
}

func change(name string, fn func(draft *Snapshot, old *Entry) error) Edit {
	return Edit{func(draft *Snapshot) error {
		old, err := draft.Entry(name)
		if err != nil {
			return err
		}
		return fn(draft, old)
	}}
}

func (s *Snapshot) put(e *Entry, err error) error {
	if err == nil {
		s.entries[e.key] = e
	}
	return err
}

// Apply makes the edits in order, and publishes them as one new epoch. If any
// fails, or there are none, nothing changes.
//
// A missing entry gives gpuring.ErrNoEntry. A bad name, a nil device or the zero
// Edit gives gpuring.ErrInvalid. A plan that parks on a flag word or a bell which
// the entry lacks gives gpuring.ErrNoCapability, and more than 4,096 plans in an
// entry, or 256 bytes in a point's name, give gpuring.ErrLimit.
func (r *Registry) Apply(edits ...Edit) error {
	if len(edits) == 0 {
		return nil
	}
	r.editing.Lock()
	defer r.editing.Unlock()
	old := r.Snapshot()
	draft := &Snapshot{epoch: old.epoch + 1, entries: map[string]*Entry{}}
	maps.Copy(draft.entries, old.entries)
	for i, edit := range edits {
		err := errZeroEdit
		if edit.apply != nil {
			err = edit.apply(draft)
		}
		if err != nil {
			return errs.New(gpuring.CodeOf(err), "edit %d failed, so nothing changed: %w", i, err)
		}
	}
	r.current.Store(draft)
	return nil
}

var errZeroEdit = errs.New(gpuring.ErrInvalid, "the edit is the zero value")
