"""Isaac Lab and mjlab. Each steps all of a task's envs at once, in tensors that stay on the learner's device."""
