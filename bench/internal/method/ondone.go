package method

import "github.com/gpuring/gpuring/bench/internal/load"

// onDone launches each next kernel from the last one's callback, on the loop.
func onDone(d *Device, streams []*ourStream) (Runner, error) {
	return func(lanes []*load.Lane) error {
		// The caller is woken once: by the last lane to finish, or a failure.
		result, running := make(chan error, 1), len(lanes)
		end := func(err error) {
			if running--; running == 0 || err != nil {
				select {
				case result <- err:
				default:
				}
			}
		}
		err := d.gpu.Reactor().Post(func() {
			for i, lane := range lanes {
				c := &chain{stream: streams[i], lane: lane, end: end}
				c.callback = c.done
				c.feed()
			}
		})
		if err != nil {
			return err
		}
		return <-result
	}, nil
}

// chain is one stream's run of callbacks. Only the loop touches it.
type chain struct {
	stream   *ourStream
	lane     *load.Lane
	callback func(error) // done, bound once
	end      func(error)
}

func (c *chain) done(err error) {
	if err != nil {
		c.end(err)
		return
	}
	c.lane.Done()
	c.feed()
}

func (c *chain) feed() {
	for step, slot, ok := c.lane.Next(); ok; step, slot, ok = c.lane.Next() {
		err := c.stream.submit(c.lane, step, slot)
		if err == nil {
			err = c.stream.marks[slot].OnDone(c.callback)
		}
		if err != nil {
			c.end(err)
			return
		}
	}
	if c.lane.Finished() {
		c.end(nil)
	}
}
