"""Subspaces that were found: where they lie, how they were searched for, and of which model they are."""
