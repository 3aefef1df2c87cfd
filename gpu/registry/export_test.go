package registry

// Refreshes returns how often h has taken a new snapshot.
func (h *Handle) Refreshes() int {
	h.choosing.Lock()
	defer h.choosing.Unlock()
	return h.refreshes
}
