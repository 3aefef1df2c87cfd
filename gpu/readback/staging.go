package readback

import (
	"context"
	"errors"
	"slices"

	"github.com/gpuring/gpuring/gpu"
)

// stage is pinned memory, and the last copy that was queued into it.
type stage struct {
	gpu.Buffer
	stream *gpu.Stream // nil if there was none
	mark   gpu.Mark    // zero if none could be recorded
}

// stageFor returns staging that holds no copy in flight, and that no earlier copy
// can write after one that is queued on s now. So it adds at most the depth for
// each stream that was given up on.
func (r *Readback[T]) stageFor(s *gpu.Stream) (*stage, error) {
	for _, t := range r.stages {
		if (t.stream == nil || t.stream == s) && !r.inUse(t) {
			return t, nil
		}
	}
	for _, t := range r.stages {
		if r.inUse(t) {
			continue
		}
		if done, err := t.mark.Poll(); done && err == nil {
			return t, nil
		}
	}
	return r.addStage()
}

func (r *Readback[T]) inUse(t *stage) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.recent, func(f *flight[T]) bool { return f.flying() && f.from == t })
}

func (r *Readback[T]) addStage() (*stage, error) {
	staging, err := r.dev.AllocHost(r.buffer.Len())
	if err != nil {
		return nil, err
	}
	t := &stage{Buffer: staging}
	r.stages = append(r.stages, t)
	return t, nil
}

func (r *Readback[T]) free() error {
	err := r.buffer.Free()
	for _, t := range r.stages {
		err = errors.Join(err, t.Free())
	}
	return err
}

// lockIdle takes turn once the memory can be freed, or fails without it.
func (r *Readback[T]) lockIdle(ctx context.Context) (err error) {
	if err := receive(ctx, r.turn); err != nil {
		return err
	}
	for _, t := range r.stages {
		switch {
		case t.mark != gpu.Mark{}:
			err = t.mark.Wait(ctx)
		case t.stream != nil:
			err = t.stream.Sync(ctx)
		}
		if err != nil && r.dev.Err() == nil { // a failed device leaks what it may still use
			r.endTurn()
			return err
		}
		t.stream, t.mark = nil, gpu.Mark{}
	}
	return nil
}
