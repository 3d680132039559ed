"""The tokenizer that belongs to a model. transformers keeps a model's name, but not its subfolder or revision."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.models.adapters import adapters_of, may_have_own_tokenizer

Tokenizer = Any
FileOptions = Mapping[str, Any]  # arguments of from_pretrained that say which files are meant
EmbeddingRows = Float[Tensor, "token width"]  # of embeddings


def remember(model: Any, source: FileOptions, *, tokenizer_name: str | None = None) -> None:
    """Note where `load` took a model from, with the adapters that it has now."""
    model._patchkit_source, model._patchkit_adapters = dict(source), dict(adapters_of(model))
    model._patchkit_tokenizer_name = tokenizer_name


def own_tokenizer(model: Any) -> Tokenizer:
    if not model.name_or_path:
        raise PatchkitError("This model was not loaded by name, so its tokenizer is unknown. Pass tokenizer=.")
    known = getattr(model, "_patchkit_adapters", {})
    added = [config for key, config in adapters_of(model).items() if known.get(key) != config]
    if any(may_have_own_tokenizer(config, model.name_or_path) for config in added):
        raise PatchkitError(
            "The model's adapter may have a tokenizer of its own, and PEFT does not record where an adapter came "
            "from. Pass tokenizer=, or load the adapter's folder with patchkit.load."
        )
    name = getattr(model, "_patchkit_tokenizer_name", None) or model.name_or_path
    sources = [model._patchkit_source] if hasattr(model, "_patchkit_source") else _possible_sources(model)
    found, failure = [], None
    for source in sources:
        try:
            found.append(tokenizer_at(name, source))
        except PatchkitError as error:
            failure = error
    if failure and not found:
        raise failure
    if len(found) > 1 and len({tokenizer.backend_tokenizer.to_str() for tokenizer in found}) > 1:
        raise PatchkitError(
            f"{name!r} has subfolders or revisions with different tokenizers, and transformers does not record "
            "which one the model came from. Pass tokenizer=, or load the model with patchkit.load."
        )
    return found[0]


def tokenizer_at(name: str, source: FileOptions) -> Tokenizer:
    # A folder's files can change between calls; its modification times tell.
    folder = Path(name, source.get("subfolder") or "")
    stamp = max((file.stat().st_mtime_ns for file in os.scandir(folder)), default=0) if folder.is_dir() else 0
    try:
        return _load_tokenizer(name, stamp, **source)
    except (OSError, ValueError) as error:
        raise PatchkitError(f"No tokenizer loads from {str(folder)!r} ({error}). Pass tokenizer=.") from error


@lru_cache(maxsize=8)
def _load_tokenizer(name: str, stamp: int, **source: Any) -> Tokenizer:
    from transformers import AutoTokenizer

    # Mistral's own backend for tekken.json has no character offsets.
    tokenizer = AutoTokenizer.from_pretrained(name, mistral_format=False, **source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it holds no vocabulary")
    return tokenizer


def _possible_sources(model: Any) -> list[FileOptions]:
    """The folders on this machine that the model can have been read from; by its weights, where those tell."""
    from huggingface_hub import constants

    name = model.name_or_path
    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    is_folder = os.path.isdir(name)
    roots = {Path(name): {}} if is_folder else {root: {"revision": root.name} for root in cached.glob("*")}
    sources: dict[Path, FileOptions] = {}
    for root, revision in roots.items():
        for config in (file for depth in range(3) for file in sorted(root.glob("*/" * depth + "config.json"))):
            subfolder = config.parent.relative_to(root).as_posix()
            sources[config.parent] = revision if config.parent == root else {**revision, "subfolder": subfolder}
    matching = [folder for folder in sources if len(sources) > 1 and _holds_embeddings(folder, model, torch.equal)]
    plausible = matching or [folder for folder in sources if is_folder or _may_hold_model(folder, model)]
    if not plausible and not is_folder:
        raise PatchkitError(
            f"No revision of {name!r} in the Hub's default cache holds this model's embeddings, and transformers does "
            "not record a cache_dir or a revision. Pass tokenizer=, or load the model with patchkit.load."
        )
    return [sources[folder] for folder in plausible] or [{}]


def _may_hold_model(folder: Path, model: Any) -> bool:
    """Whether the embeddings there are the model's, but for some training. Any weights do if they cannot be read."""
    if any(folder.glob("*.safetensors")) and _is_readable(model.get_input_embeddings().weight):
        return _holds_embeddings(folder, model, _point_alike)
    return any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))


def _point_alike(saved: EmbeddingRows, own: EmbeddingRows) -> bool:
    return bool(torch.cosine_similarity(saved.flatten().float(), own.flatten().float(), dim=0) > 0.9)


def _is_readable(weight: Tensor) -> bool:
    """Not offloaded, sharded or packed."""
    return type(weight) is torch.nn.Parameter and not weight.is_meta


def _holds_embeddings(folder: Path, model: Any, agree: Callable[[EmbeddingRows, EmbeddingRows], bool]) -> bool:
    from safetensors import SafetensorError, safe_open

    weight = model.get_input_embeddings().weight
    if not _is_readable(weight):
        return False
    rows = slice(len(weight) // 2, len(weight) // 2 + 8)
    for file in folder.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:  # another job may be writing it
            for saved in map(tensors.get_slice, tensors.keys()):
                if saved.get_shape() == list(weight.shape) and agree(saved[rows].to(weight), weight[rows]):
                    return True
    return False
