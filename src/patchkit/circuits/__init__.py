"""Circuits, and all that can be done with them without running a model."""
