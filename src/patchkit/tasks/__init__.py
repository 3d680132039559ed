"""Built-in tasks. Each is drawn against the model's tokenizer."""

from patchkit.tasks._arithmetic import arithmetic
from patchkit.tasks._facts import facts
from patchkit.tasks._greater_than import greater_than
from patchkit.tasks._ioi import ioi

__all__ = ["arithmetic", "facts", "greater_than", "ioi"]
