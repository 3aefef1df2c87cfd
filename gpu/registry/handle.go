package registry

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// Placement says which entries may serve a handle.
type Placement struct {
	Name  string // "" means any entry whose device is neither poisoned nor closed
	Needs Capabilities
}

// Handle follows a placement through a registry's edits.
type Handle struct {
	registry *Registry
	cached   atomic.Pointer[choice]
	place    Placement
	driver   string // the kind that it is bound for; "" only inside Bind

	choosing  sync.Mutex
	refreshes int // how often it took a new snapshot
}

// choice is what a placement comes to in one snapshot.
type choice struct {
	snapshot *Snapshot
	entry    *Entry
	err      error
	roaming  bool // it stands only while the entry is healthy
}

func (c *choice) stands(latest *Snapshot) bool {
	return c.snapshot == latest && (!c.roaming || c.entry.dev.Err() == nil)
}

// Bind returns a handle for p, bound for the kind of driver of the entry that
// serves p now. If none does, it fails as Handle.Entry would. A name with no
// letter or digit gives gpuring.ErrInvalid.
func (r *Registry) Bind(p Placement) (*Handle, error) {
	h := &Handle{registry: r, place: p}
	c := h.choose(r.Snapshot(), nil)
	if c.err != nil {
		return nil, c.err
	}
	h.driver = c.entry.dev.Info().Driver
	h.cached.Store(c)
	return h, nil
}

// Entry returns the entry that serves the placement. It takes a new snapshot
// once after each change of epoch, and otherwise neither locks nor allocates.
//
// A handle with a name returns that entry whatever its health. One without stays
// with its entry while that serves, and then takes the first by name that does;
// for a lost device it looks in the snapshot that it has, and needs no edit.
//
// It fails with gpuring.ErrNoEntry if there is no such entry, with
// gpuring.ErrNoCapability if it lacks what is needed, and with
// gpuring.ErrDriverChanged if its driver is not of the kind that the handle is
// bound for. A later edit can mend each.
func (h *Handle) Entry() (*Entry, error) {
	c := h.cached.Load()
	if !c.stands(h.registry.current.Load()) {
		c = h.renew()
	}
	return c.entry, c.err
}

func (h *Handle) renew() *choice {
	h.choosing.Lock()
	defer h.choosing.Unlock()
	c, latest := h.cached.Load(), h.registry.current.Load()
	if c.snapshot != latest {
		h.refreshes++
	}
	if !c.stands(latest) {
		c = h.choose(latest, c.entry)
		h.cached.Store(c)
	}
	return c
}

func (h *Handle) choose(s *Snapshot, last *Entry) *choice {
	if h.place.Name != "" {
		e, err := s.Entry(h.place.Name)
		if err == nil {
			err = h.suits(e)
		}
		if err != nil {
			return &choice{snapshot: s, err: err}
		}
		return &choice{snapshot: s, entry: e}
	}

	entries := s.Entries()
	if last != nil && s.entries[last.key] != nil {
		entries = slices.Insert(entries, 0, s.entries[last.key])
	}
	// Of the ways to fail, tell of the entry that came nearest to serving.
	nearest := errs.New(gpuring.ErrNoEntry, "the registry has no healthy entry")
	for _, e := range entries {
		if e.dev.Err() != nil {
			continue
		}
		err := h.suits(e)
		if err == nil {
			return &choice{snapshot: s, entry: e, roaming: true}
		}
		if gpuring.CodeOf(nearest) != gpuring.ErrDriverChanged {
			nearest = errs.New(gpuring.CodeOf(err), "no healthy entry serves: %w", err)
		}
	}
	return &choice{snapshot: s, err: nearest}
}

func (h *Handle) suits(e *Entry) error {
	if err := e.offers(h.place.Needs); err != nil {
		return err
	}
	if driver := e.dev.Info().Driver; h.driver != "" && driver != h.driver {
		return errs.New(gpuring.ErrDriverChanged, "entry %q has a %s driver, and the handle is bound for %s", e.name, driver, h.driver)
	}
	return nil
}
