"""Activation patching for Hugging Face language models."""

from patchkit import tasks
from patchkit.corruptions import GaussianNoise, Prompt, SymmetricTokenReplacement
from patchkit.errors import PatchkitError
from patchkit.metrics import KLDivergence, LogitDifference, Probability, Ratio, Readout, StolfoRelative
from patchkit.models.families import Layout
from patchkit.models.loading import load
from patchkit.patchers import Grid, Patch, Shape, SingleLayer, SlidingWindow
from patchkit.results.comparison import Comparison
from patchkit.results.result import Result
from patchkit.sweep import compare, patch_sweep, path_sweep
from patchkit.tasks.example import Example
from patchkit.tasks.task import Task
from patchkit.tasks.tokens import Tokens

__all__ = [
    "Comparison",
    "Example",
    "GaussianNoise",
    "Grid",
    "KLDivergence",
    "Layout",
    "LogitDifference",
    "Patch",
    "PatchkitError",
    "Probability",
    "Prompt",
    "Ratio",
    "Readout",
    "Result",
    "Shape",
    "SingleLayer",
    "SlidingWindow",
    "StolfoRelative",
    "SymmetricTokenReplacement",
    "Task",
    "Tokens",
    "compare",
    "load",
    "patch_sweep",
    "path_sweep",
    "tasks",
]
