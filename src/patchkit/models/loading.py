"""Loading a model with its adapter and tokenizer, and finding those in what the user passed."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.errors import PatchkitError

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedConfig

# Aliases, so that importing patchkit does not import transformers.
Model = Any
Tokenizer = Any
LoadOptions = Mapping[str, object]  # arguments of from_pretrained
EmbeddingRows = Float[Tensor, "token width"]

_VERSION_OPTIONS = "revision", "subfolder"
_HUB_OPTIONS = (*_VERSION_OPTIONS, "cache_dir", "token", "local_files_only")
_CAUSAL_ONLY = "patchkit patches causal, decoder-only language models, such as GPT-2, Pythia or Llama."
_NOT_IN_THE_LAYERS = {
    "POLY": "it needs task ids beside the tokens",
    "XLORA": "it runs the model twice, to weigh its adapters",
    "SHADOW": "it carries a second stream beside the model's",
}


def load(name: str | os.PathLike[str], **from_pretrained_kwargs: object) -> Model:
    """Load a plain transformers model, in float32 unless told and on the accelerator when there is one.

    Args:
        name: A model or a PEFT adapter, on the Hugging Face Hub or in a folder. A model that also takes images
            is patched on text.
        **from_pretrained_kwargs: Such as `dtype="bfloat16"` or `device_map="auto"`. Under `torchrun`,
            `tp_plan="auto"` shards the model among the processes.
    """
    from transformers import AutoConfig

    name = os.fspath(name)
    options = from_pretrained_kwargs
    source = _among(options, *_HUB_OPTIONS, "trust_remote_code")
    if "device" in options:
        raise PatchkitError(f"load takes no device=. Write device_map={str(options['device'])!r}.")
    try:
        config = AutoConfig.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        if adapter := _adapter_config(name, _among(options, *_HUB_OPTIONS)):
            return _load_adapted(name, adapter, options)
        raise PatchkitError(
            f"No model loads from {name!r}. Give a name on the Hugging Face Hub that you can reach, or a "
            f"folder with a config.json. transformers says: {error}"
        ) from error
    _check_causal(config)
    # from_pretrained would keep the checkpoint's dtype, and half precision moves logits by tenths.
    options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
    if "tp_plan" in options and "distributed_config" not in options:  # transformers is dropping the short form
        options["distributed_config"] = {key: options.pop(key) for key in ("tp_plan", "tp_size") if key in options}
    is_sharded = "distributed_config" in options and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if torch.accelerator.is_available() and not is_sharded:
        kind = torch.device(torch.accelerator.current_accelerator() or "cpu").type
        options.setdefault("device_map", f"{kind}:{os.environ.get('LOCAL_RANK', 0)}")
    model = _auto_class(config).from_pretrained(name, **options)
    # For `tokenizer_of`: transformers keeps a model's name, but not its subfolder or revision.
    model._patchkit_source = source
    model._patchkit_adapters = dict(adapters_of(model))
    for weight in model.parameters():
        # Weights mapped from a file lie off the cache lines, which slows a CPU's products by a sixth.
        if weight.is_cpu and type(weight) is torch.nn.Parameter and weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model


def _among(options: LoadOptions, *keys: str) -> LoadOptions:
    return {key: options[key] for key in keys if key in options}


def _auto_class(config: "PreTrainedConfig") -> type[Model]:
    import transformers

    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise PatchkitError(f"transformers has no causal language model of the type {config.model_type!r}. {_CAUSAL_ONLY}")


def _load_adapted(name: str, adapter: "PeftConfig", options: LoadOptions) -> Model:
    """The adapter on its base model. A revision or a subfolder is the adapter's."""
    from peft import PeftModel
    from transformers.utils import cached_file

    if not adapter.base_model_name_or_path:
        raise PatchkitError(f"The adapter {name!r} names no base model. Load it with PeftModel.from_pretrained.")
    shared = {key: value for key, value in options.items() if key not in _VERSION_OPTIONS}
    if adapter.revision:
        shared["revision"] = adapter.revision
    base = load(adapter.base_model_name_or_path, **shared)
    source = _among(options, *_HUB_OPTIONS)
    files = "tokenizer_config.json", "tokenizer.json"
    if any(cached_file(name, file, _raise_exceptions_for_missing_entries=False, **source) for file in files):
        base._patchkit_tokenizer_name = name
        base._patchkit_source = source
        size = len(_tokenizer_at(name, source))
        if size > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(size, mean_resizing=False)  # the adapter brings the new rows
    model = PeftModel.from_pretrained(base, name, **source)
    base._patchkit_adapters = dict(adapters_of(base))
    return model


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


def _unwrapped(model: Model) -> Model:
    """Without the wrappers of torch.compile and PEFT, which add nothing to what the model computes."""
    for adapter in adapters_of(model).values():
        _check_adapter(adapter)
    is_peft = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    if not is_peft and "_orig_mod" not in getattr(model, "_modules", ()):
        return model
    if model._forward_hooks or model._forward_pre_hooks:
        raise PatchkitError(
            f"The {type(model).__name__} around the model has a hook, which a sweep would not run. Register it on "
            "the transformers model inside."
        )
    inner = next(model._modules[key] for key in ("_orig_mod", "base_model", "model") if key in model._modules)
    return _unwrapped(inner)


def _check_causal(config: "PreTrainedConfig") -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", 0)
    if encoder or getattr(config, "is_encoder_decoder", False) or not getattr(config, "is_causal", True):
        raise PatchkitError(f"{config.model_type!r} is an encoder or encoder-decoder model. {_CAUSAL_ONLY}")


def adapters_of(model: Model) -> Mapping[str, "PeftConfig"]:
    """Their configs by name. The model inside a `PeftModel` has them too, if its layers were changed."""
    return getattr(model, "peft_config", None) or {}


def active_adapters(layer: nn.Module) -> Sequence[str]:
    """The names of those that act in one module."""
    return getattr(layer, "active_adapters", ()) if getattr(layer, "disable_adapters", None) is False else ()


def _check_adapter(config: "PeftConfig") -> None:
    """Most kinds replace layers, and need nothing from `PeftModel.forward`. The others would be dropped."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    reason = _NOT_IN_THE_LAYERS.get(kind)
    if config.is_prompt_learning:
        reason = "it adds virtual tokens, which have no position in the prompt"
    elif getattr(config, "alora_invocation_tokens", None):
        kind = "activated LoRA"
        reason = "it switches on at a place in the prompt, from outside the model"
    if reason:
        raise PatchkitError(
            f"patchkit cannot patch a model with a {kind} adapter: {reason}. Adapters that change the layers, such "
            "as LoRA, DoRA and IA3, work. To study the model without this adapter, load it again by itself."
        )


def _may_have_own_tokenizer(config: "PeftConfig", base_name: str) -> bool:
    """An adapter that was read from files, or one that learns embeddings."""
    learns_tokens = getattr(config, "modules_to_save", None) or getattr(config, "trainable_token_indices", None)
    # The one trace that is_trainable=True leaves: a new adapter holds the model's own string, and a read one a copy.
    was_read = config.inference_mode or config.base_model_name_or_path is not base_name
    return bool(was_read or learns_tokens)


def _adapter_config(name: str, source: LoadOptions) -> "PeftConfig | None":
    """None unless `name` holds an adapter."""
    from transformers.utils import find_adapter_config_file, is_peft_available

    try:
        if find_adapter_config_file(name, **source) is None:
            return None
    except OSError:  # nothing at all goes by that name
        return None
    if not is_peft_available():
        raise PatchkitError(f"{name!r} holds a PEFT adapter. To load it, run: pip install peft")
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(name, **source)
    _check_adapter(config)
    return config


def tokenizer_of(model: Model) -> Tokenizer:
    """The one that was published with the model."""
    model = _unwrapped(model)
    if not model.name_or_path:
        raise PatchkitError("This model was not loaded by name, so its tokenizer is unknown. Pass tokenizer=.")
    known = getattr(model, "_patchkit_adapters", {})
    added = [config for key, config in adapters_of(model).items() if known.get(key) != config]
    if any(_may_have_own_tokenizer(config, model.name_or_path) for config in added):
        raise PatchkitError(
            "The model's adapter may have a tokenizer of its own, and PEFT does not record where an adapter came "
            "from. Pass tokenizer=, or load the adapter's folder with patchkit.load."
        )
    name = getattr(model, "_patchkit_tokenizer_name", None) or model.name_or_path
    sources = [model._patchkit_source] if hasattr(model, "_patchkit_source") else _possible_sources(model)
    found = []
    failure = None
    for source in sources:
        try:
            found.append(_tokenizer_at(name, source))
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


def _tokenizer_at(name: str, source: LoadOptions) -> Tokenizer:
    # A folder's files can change between calls; its modification times tell.
    folder = Path(name, str(source.get("subfolder") or ""))
    stamp = max((file.stat().st_mtime_ns for file in os.scandir(folder)), default=0) if folder.is_dir() else 0
    try:
        return _load_tokenizer(name, stamp, **source)
    except (OSError, ValueError) as error:
        raise PatchkitError(f"No tokenizer loads from {str(folder)!r} ({error}). Pass tokenizer=.") from error


@lru_cache(maxsize=8)
def _load_tokenizer(name: str, stamp: int, **source: object) -> Tokenizer:
    from transformers import AutoTokenizer

    # Mistral's own backend for tekken.json has no character offsets.
    tokenizer = AutoTokenizer.from_pretrained(name, mistral_format=False, **source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it holds no vocabulary")
    return tokenizer


def _possible_sources(model: Model) -> list[LoadOptions]:
    """The folders on this machine that the model can have been read from; by its weights, where those tell."""
    from huggingface_hub import constants

    name = model.name_or_path
    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    is_folder = os.path.isdir(name)
    roots = {Path(name): {}} if is_folder else {root: {"revision": root.name} for root in cached.glob("*")}
    sources: dict[Path, LoadOptions] = {}
    for root, revision in roots.items():
        for pattern in "config.json", "*/config.json", "*/*/config.json":
            for config in sorted(root.glob(pattern)):
                subfolder = config.parent.relative_to(root).as_posix()
                sources[config.parent] = revision if config.parent == root else {**revision, "subfolder": subfolder}
    weight: Any = getattr(model.get_input_embeddings(), "weight", None)
    matching = [folder for folder in sources if len(sources) > 1 and _holds_embeddings(folder, weight, torch.equal)]
    plausible = matching or [folder for folder in sources if is_folder or _may_hold_model(folder, weight)]
    if not plausible and not is_folder:
        raise PatchkitError(
            f"No revision of {name!r} in the Hub's default cache holds this model's embeddings, and transformers does "
            "not record a cache_dir or a revision. Pass tokenizer=, or load the model with patchkit.load."
        )
    return [sources[folder] for folder in plausible] or [{}]


def _may_hold_model(folder: Path, weight: Tensor) -> bool:
    """Whether the embeddings there are the model's, but for some training. Any weights do if they cannot be read."""
    if not any(folder.glob("*.safetensors")):
        return any(folder.glob("*.bin"))
    return not _is_readable(weight) or _holds_embeddings(folder, weight, _point_alike)


def _point_alike(saved: EmbeddingRows, own: EmbeddingRows) -> bool:
    return bool(torch.cosine_similarity(saved.flatten().float(), own.flatten().float(), dim=0) > 0.9)


def _is_readable(weight: Tensor) -> bool:
    """Not offloaded, sharded or packed."""
    return type(weight) is torch.nn.Parameter and not weight.is_meta


def _holds_embeddings(folder: Path, weight: Tensor, agree: Callable[[EmbeddingRows, EmbeddingRows], bool]) -> bool:
    from safetensors import SafetensorError, safe_open

    if not _is_readable(weight):
        return False
    rows = slice(len(weight) // 2, len(weight) // 2 + 8)
    for file in folder.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:  # another job may be writing it
            for saved in map(tensors.get_slice, tensors.keys()):
                if saved.get_shape() == list(weight.shape) and agree(saved[rows].to(weight), weight[rows]):
                    return True
    return False
