"""The engine, which alone knows hooks, batches and caches."""
