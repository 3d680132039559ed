"""A sweep from its arguments to its results: order of work, checkpoints and processes."""
