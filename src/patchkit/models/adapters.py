"""PEFT's adapters: which kinds can be patched, and loading one from a folder."""

from collections.abc import Mapping
from typing import Any

from patchkit.errors import PatchkitError

_NOT_IN_THE_LAYERS = {
    "POLY": "it needs task ids beside the tokens",
    "XLORA": "it runs the model twice, to weigh its adapters",
    "SHADOW": "it carries a second stream beside the model's",
}


def adapters_of(model: Any) -> Mapping[str, Any]:
    """Their configs by name. The model inside a `PeftModel` has them too, if its layers were changed."""
    return getattr(model, "peft_config", None) or {}


def check_adapter(config: Any) -> None:
    """Most kinds replace layers, and need nothing from `PeftModel.forward`. The others would be dropped."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    reason = _NOT_IN_THE_LAYERS.get(kind)
    if config.is_prompt_learning:
        reason = "it adds virtual tokens, which have no position in the prompt"
    elif getattr(config, "alora_invocation_tokens", None):
        kind, reason = "activated LoRA", "it switches on at a place in the prompt, from outside the model"
    if reason:
        raise PatchkitError(
            f"patchkit cannot patch a model with a {kind} adapter: {reason}. Adapters that change the layers, such "
            "as LoRA, DoRA and IA3, work. To study the model without this adapter, load it again by itself."
        )


def may_have_own_tokenizer(config: Any, base_name: str) -> bool:
    """An adapter that was read from files, or one that learns embeddings."""
    learns_tokens = getattr(config, "modules_to_save", None) or getattr(config, "trainable_token_indices", None)
    # The one trace that is_trainable=True leaves: a new adapter holds the model's own string, and a read one a copy.
    was_read = config.inference_mode or config.base_model_name_or_path is not base_name
    return bool(was_read or learns_tokens)


def adapter_config(name: str, source: Mapping[str, Any]) -> Any:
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

    check_adapter(config := PeftConfig.from_pretrained(name, **source))
    return config
