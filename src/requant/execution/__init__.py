"""Run a model: whole, in segments or under observation, in a child process that may crash."""
