"""Loading a model, and finding the language model in what the user passed."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchkit.errors import PatchkitError
from patchkit.models.adapters import adapter_config, adapters_of, check_adapter
from patchkit.models.tokenizers import own_tokenizer, remember, tokenizer_at

# Aliases, so that importing patchkit does not import transformers.
Model = Any
Tokenizer = Any

_VERSION_OPTIONS = "revision", "subfolder"
_HUB_OPTIONS = (*_VERSION_OPTIONS, "cache_dir", "token", "local_files_only")


def load(name: str | os.PathLike[str], **from_pretrained_kwargs: Any) -> Model:
    """Load a plain transformers model, in float32 unless told and on the accelerator when there is one.

    Args:
        name: A model or a PEFT adapter, on the Hugging Face Hub or in a folder. A model that also takes images
            is patched on text.
        **from_pretrained_kwargs: Such as `dtype="bfloat16"` or `device_map="auto"`.
    """
    from transformers import AutoConfig

    name, options = os.fspath(name), from_pretrained_kwargs
    source = _among(options, *_HUB_OPTIONS, "trust_remote_code")
    if "device" in options:
        raise PatchkitError(f"load takes no device=. Write device_map={str(options['device'])!r}.")
    try:
        config = AutoConfig.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        if (adapter := adapter_config(name, _among(options, *_HUB_OPTIONS))) is not None:
            return _load_adapted(name, adapter, options)
        raise PatchkitError(
            f"No model loads from {name!r}. Give a name on the Hugging Face Hub that you can reach, or a "
            f"folder with a config.json. transformers says: {error}"
        ) from error
    _check_causal(config)
    # from_pretrained would keep the checkpoint's dtype, and half precision moves logits by tenths.
    options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
    if torch.accelerator.is_available():
        kind = torch.device(torch.accelerator.current_accelerator() or "cpu").type
        options.setdefault("device_map", f"{kind}:{os.environ.get('LOCAL_RANK', 0)}")
    model = _auto_class(config).from_pretrained(name, **options)
    remember(model, source)
    for weight in model.parameters():
        # Weights mapped from a file lie off the cache lines, which slows a CPU's products by a sixth.
        if weight.is_cpu and type(weight) is torch.nn.Parameter and weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model


def _among(options: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}


def _auto_class(config: Any) -> Any:
    import transformers

    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise PatchkitError(f"transformers has no causal language model of the type {config.model_type!r}. {_CAUSAL_ONLY}")


def _load_adapted(name: str, adapter: Any, options: Mapping[str, Any]) -> Model:
    """The adapter on its base model. A revision or a subfolder is the adapter's."""
    from peft import PeftModel

    if not adapter.base_model_name_or_path:
        raise PatchkitError(f"The adapter {name!r} names no base model. Load it with PeftModel.from_pretrained.")
    shared = {key: value for key, value in options.items() if key not in _VERSION_OPTIONS}
    base = load(adapter.base_model_name_or_path, **shared, **{"revision": adapter.revision} if adapter.revision else {})
    source = _among(options, *_HUB_OPTIONS)
    has_tokenizer = _has_tokenizer(name, source)
    if has_tokenizer and (tokens := len(tokenizer_at(name, source))) > base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(tokens, mean_resizing=False)  # the adapter brings the new rows
    model = PeftModel.from_pretrained(base, name, **source)
    remember(base, source if has_tokenizer else base._patchkit_source, tokenizer_name=name if has_tokenizer else None)
    return model


def _has_tokenizer(name: str, source: Mapping[str, Any]) -> bool:
    from transformers.utils import cached_file

    files = "tokenizer_config.json", "tokenizer.json"
    return any(cached_file(name, file, _raise_exceptions_for_missing_entries=False, **source) for file in files)


def language_model(model: object) -> Model:
    """The causal language model behind what the user passed."""
    from transformers import PreTrainedModel

    inner = _unwrapped(model)
    if not isinstance(inner, PreTrainedModel):
        raise PatchkitError(
            f"The model must be a transformers or PEFT model, not a {type(model).__name__}. Load one with "
            "patchkit.load(name), or pass the model that is inside a wrapper."
        )
    _check_causal(inner.config)
    if inner.get_output_embeddings() is None:
        raise PatchkitError(
            f"{type(inner).__name__} has no language-model head. Load it with patchkit.load(name) "
            "or AutoModelForCausalLM."
        )
    return inner


def _unwrapped(model: Any) -> Model:
    """Without the wrappers of torch.compile and PEFT, which add nothing to what the model computes."""
    for adapter in adapters_of(model).values():
        check_adapter(adapter)
    is_peft = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    if not is_peft and "_orig_mod" not in getattr(model, "_modules", ()):
        return model
    if model._forward_hooks or model._forward_pre_hooks:
        raise PatchkitError(
            f"The {type(model).__name__} around the model has a hook, which a sweep would not run. Register it on "
            "the transformers model inside."
        )
    return _unwrapped(
        next(model._modules[key] for key in ("_orig_mod", "base_model", "model") if key in model._modules)
    )


_CAUSAL_ONLY = "patchkit patches causal, decoder-only language models, such as GPT-2, Pythia or Llama."


def _check_causal(config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", 0)
    if encoder or getattr(config, "is_encoder_decoder", False) or not getattr(config, "is_causal", True):
        raise PatchkitError(f"{config.model_type!r} is an encoder or encoder-decoder model. {_CAUSAL_ONLY}")


def tokenizer_of(model: Model) -> Tokenizer:
    return own_tokenizer(_unwrapped(model))
