"""Letting the model write, under patches. `generator.py` has the loop."""
