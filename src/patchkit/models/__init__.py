"""Loading models, and finding where each keeps its sites."""
