"""Running planned passes on a model, and reading what it says."""
