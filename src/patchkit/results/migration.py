"""Bringing the `info` of older files up to date."""

from typing import Any

from patchkit.metrics import KLDivergence, LogitDifference, Metric, Probability, StolfoRelative, traits_info

# Format version 1 knew a metric only by this description.
_VERSION_1_METRICS: dict[str, Metric] = {
    "Probability()": Probability(),
    "KLDivergence()": KLDivergence(),
    "StolfoRelative()": StolfoRelative(),
    "LogitDifference(normalize='mean')": LogitDifference("mean"),
    "LogitDifference(normalize='example')": LogitDifference("example"),
    "LogitDifference(normalize=None)": LogitDifference(None),
}


def migrated(info: dict[str, Any]) -> dict[str, Any]:
    by_name = traits_info(_VERSION_1_METRICS.get(info["metric"]))["metric_traits"]
    return info | {"metric_traits": by_name | info.get("metric_traits", {})}
