package fill

// AsCoroutine lets one test serve both forms of task.
func AsCoroutine(step Step) func(*Task) error {
	return func(t *Task) error {
		for err := t.Err(); ; {
			switch next := step(t, err); next.verb {
			case await:
				err = t.Await(next.op)
			case yield:
				err = t.Yield()
			default:
				return next.result
			}
		}
	}
}
