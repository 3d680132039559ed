"""Loading a model and the tokenizer that belongs to it."""

import os
from functools import lru_cache
from typing import Any

import torch

from patchkit.errors import PatchkitError

# Aliases, so that importing patchkit does not import transformers.
Model = Any
Tokenizer = Any


def load(name: str | os.PathLike[str], **from_pretrained_kwargs: Any) -> Model:
    """Load a plain transformers model, in float32 unless told and on the accelerator when there is one.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        **from_pretrained_kwargs: Such as `dtype="bfloat16"` or `device_map="auto"`.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    options = from_pretrained_kwargs
    source = {key: options[key] for key in _SOURCE_OPTIONS if key in options}
    if "device" in options:
        raise PatchkitError(f"load takes no device=. Write device_map={str(options['device'])!r}.")
    try:
        config = AutoConfig.from_pretrained(name, **source)
    except OSError as error:
        raise PatchkitError(
            f"No model loads from {os.fspath(name)!r}. Give a name on the Hugging Face Hub that you can reach, or a "
            f"folder with a config.json. transformers says: {error}"
        ) from error
    _check_causal(config)
    # from_pretrained would keep the checkpoint's dtype, and half precision moves logits by tenths.
    options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
    if torch.accelerator.is_available():
        kind = torch.device(torch.accelerator.current_accelerator() or "cpu").type
        options.setdefault("device_map", f"{kind}:{os.environ.get('LOCAL_RANK', 0)}")
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    model._patchkit_source = source
    for weight in model.parameters():
        # Weights mapped from a file lie off the cache lines, which slows a CPU's products by a sixth.
        if weight.is_cpu and type(weight) is torch.nn.Parameter and weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model


_SOURCE_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "trust_remote_code")


def language_model(model: object) -> Model:
    """The causal language model behind what the user passed."""
    from transformers import PreTrainedModel

    inner: Model = getattr(model, "_orig_mod", model)  # compiled code would not see the hooks
    if not isinstance(inner, PreTrainedModel):
        raise PatchkitError(
            f"The model must be a transformers model, not a {type(model).__name__}. Load one with "
            "patchkit.load(name), or pass the model inside a wrapper, such as PEFT's get_base_model()."
        )
    _check_causal(inner.config)
    if inner.get_output_embeddings() is None:
        raise PatchkitError(
            f"{type(inner).__name__} has no language-model head. Load it with patchkit.load(name) "
            "or AutoModelForCausalLM."
        )
    return inner


def _check_causal(config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", 0)
    if encoder or getattr(config, "is_encoder_decoder", False) or not getattr(config, "is_causal", True):
        raise PatchkitError(
            f"{config.model_type!r} is an encoder or encoder-decoder model. patchkit patches causal, "
            "decoder-only language models, such as GPT-2, Pythia or Llama."
        )


def tokenizer_of(model: Model) -> Tokenizer:
    if not model.name_or_path:
        raise PatchkitError("This model was not loaded by name, so its tokenizer is unknown. Pass tokenizer=.")
    source = getattr(model, "_patchkit_source", {})
    # A folder's files can change between calls; its modification times tell.
    name = model.name_or_path
    stamp = max((file.stat().st_mtime_ns for file in os.scandir(name)), default=0) if os.path.isdir(name) else 0
    try:
        return _load_tokenizer(name, stamp, **source)
    except (OSError, ValueError) as error:
        raise PatchkitError(f"No tokenizer loads from {name!r} ({error}). Pass tokenizer=.") from error


@lru_cache(maxsize=8)
def _load_tokenizer(name: str, stamp: int, **source: Any) -> Tokenizer:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, **source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it holds no vocabulary")
    return tokenizer
