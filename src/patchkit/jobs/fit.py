"""Whether a task's tokens fit the model and the patcher."""

from collections.abc import Sequence

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.models.loading import Model, Tokenizer, tokenizer_of
from patchkit.tasks.encoding import Encoded

MOST_TOKENS = 32_768


def looks_ahead(model: Model) -> bool:
    """Whether tokens attend to later ones."""
    return getattr(model.config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")


def check_fit(model: Model, examples: Sequence[Encoded], extra: int) -> None:
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or MOST_TOKENS
    reads_both_ways = looks_ahead(model)
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", np.inf)
    for example in examples:
        length = (
            max(len(example.tokens), len(example.counterfactual or ()))
            + max(map(len, example.answers + example.foils))
            - 1
            + extra
        )
        if length > min(context, MOST_TOKENS):
            limit = (
                f"the model's context length of {context}" if context < MOST_TOKENS else f"the limit of {MOST_TOKENS}"
            )
            raise PatchkitError(f"{example.name} runs to {length} tokens, past {limit}. Shorten the prompt.")
        if reads_both_ways and length > len(example.tokens):
            raise PatchkitError(
                f"{example.name} runs on past its prompt, and this model attends to later tokens, so it would see "
                "the answer that it is to predict. Use answers and foils of one token, without only_correct=True."
            )
        largest = max(map(max, (example.tokens, example.counterfactual or (0,), *example.answers, *example.foils)))
        if largest >= vocabulary:
            raise PatchkitError(
                f"{example.name} has the token id {largest}, but the model has {vocabulary} embeddings. "
                "Batch the tokenizer that belongs to the model."
            )


def check_tokenizer(model: Model, given: Tokenizer, examples: Sequence[Encoded]) -> None:
    """Another model's tokenizer gives valid ids that mean other words. So may one of the same name."""
    try:
        own = tokenizer_of(model)
    except PatchkitError:
        return  # which is why the user gave one
    if own is given or not own.is_fast:
        return
    added = {*own.added_tokens_decoder, *given.added_tokens_decoder}
    for token in sorted({token for example in examples for token in example.tokens} - added):
        ours, theirs = (tokenizer.backend_tokenizer.id_to_token(token) for tokenizer in (own, given))
        if ours not in (None, theirs):
            raise PatchkitError(
                f"The token id {token} is {theirs!r} to this tokenizer, but {ours!r} to that of "
                f"{model.name_or_path!r}. Leave tokenizer= out; or, if the model was trained anew on this "
                "tokenizer, set model.name_or_path = ''."
            )
