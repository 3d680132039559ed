"""Activation patching for Hugging Face language models."""

from patchkit import tasks
from patchkit.ablations import MeanAblation, ResampleAblation, ZeroAblation
from patchkit.bases import Directions, Features
from patchkit.circuit_check import check_circuit
from patchkit.circuits.circuit import Circuit
from patchkit.corruptions import GaussianNoise, Prompt, SymmetricTokenReplacement
from patchkit.directions import check_directions, find_directions
from patchkit.errors import PatchkitError
from patchkit.jobs.held import patched
from patchkit.looking import activations, logit_attribution, logit_lens, predict
from patchkit.metrics import Accuracy, KLDivergence, LogitDifference, Probability, Ratio, Readout, StolfoRelative
from patchkit.models.families import Layout
from patchkit.models.loading import load
from patchkit.own_values import From, Steer
from patchkit.patchers import Grid, Patch, Shape, SingleLayer, SlidingWindow
from patchkit.results.comparison import Comparison
from patchkit.results.result import Result, contrast
from patchkit.results.subspaces import Subspaces
from patchkit.tasks.example import Example
from patchkit.tasks.task import Task
from patchkit.tasks.text import Tokens
from patchkit.text_score import TextScore
from patchkit.verbs import compare, edge_sweep, faithfulness, patch_sweep, path_sweep
from patchkit.version import __version__

__all__ = [
    "Accuracy",
    "Circuit",
    "Comparison",
    "Directions",
    "Example",
    "Features",
    "From",
    "GaussianNoise",
    "Grid",
    "KLDivergence",
    "Layout",
    "LogitDifference",
    "MeanAblation",
    "Patch",
    "PatchkitError",
    "Probability",
    "Prompt",
    "Ratio",
    "Readout",
    "ResampleAblation",
    "Result",
    "Shape",
    "SingleLayer",
    "SlidingWindow",
    "Steer",
    "StolfoRelative",
    "Subspaces",
    "SymmetricTokenReplacement",
    "Task",
    "TextScore",
    "Tokens",
    "ZeroAblation",
    "__version__",
    "activations",
    "check_circuit",
    "check_directions",
    "compare",
    "contrast",
    "edge_sweep",
    "faithfulness",
    "find_directions",
    "load",
    "logit_attribution",
    "logit_lens",
    "patch_sweep",
    "patched",
    "path_sweep",
    "predict",
    "tasks",
]
