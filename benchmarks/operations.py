"""Counting what Python asks of torch, for the benchmarks and the tests."""

from torch.profiler import ProfilerActivity, profile


def count_operations(call):
    """Tensor operations that Python starts, and not those that they start in turn."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        call()
    events = recorded.events()
    return sum(
        e.name.startswith("aten::") and not (e.cpu_parent and e.cpu_parent.name.startswith("aten::")) for e in events
    )
