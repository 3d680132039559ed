"""Built-in tasks. Each is drawn against the model's tokenizer."""

from patchkit.tasks.built_in import arithmetic, facts, greater_than, ioi

__all__ = ["arithmetic", "facts", "greater_than", "ioi"]
