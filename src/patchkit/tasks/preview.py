"""How a task was tokenized, as text and as HTML."""

from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from itertools import zip_longest

from patchkit.tasks.counterparts import changed_tokens
from patchkit.tasks.encoding import Encoded, EncodedTask

_Piece = tuple[str, bool]  # a token's text, and whether it is marked


class Preview:
    """Tokenized examples. The key's tokens, and those that the counterfactual changes, are marked."""

    def __init__(self, task: EncodedTask, shown: int) -> None:
        examples = task.examples
        self.examples = [example.example for example in examples]
        self._sections = {f"Example {example.index}": list(_lines(example)) for example in examples[:shown]}
        unequal = sum(not example.has_equal_lengths for example in examples)
        self._footer = f"{len(self._sections)} of {len(examples)} examples shown."
        if unequal and any(example.counterfactual for example in examples):
            self._footer += f" Without a counterfactual of the prompt's token count: {unequal}."
        left_out = Counter(task.invalid.values())
        left_out["alternatives that merge with the prompt"] = task.merged_alternatives
        if counts := ", ".join(f"{reason} ({count})" for reason, count in left_out.items() if count):
            self._footer += f" Left out: {counts}."

    def __repr__(self) -> str:
        lines = []
        for title, section in self._sections.items():
            lines.append(title)
            pad = max(len(label) for label, _ in section)
            for label, pieces in section:
                tokens = "|".join(f"«{text}»" if marked else text for text, marked in pieces)
                lines.append(f"  {label:<{pad}}  {tokens}")
        return "\n".join([*lines, self._footer])

    def _repr_html_(self) -> str:
        rows = []
        for title, section in self._sections.items():
            rows.append(f'<tr><th colspan="2" style="text-align:left">{title}</th></tr>')
            for label, pieces in section:
                tokens = "".join(_token_html(*piece) for piece in pieces)
                rows.append(f'<tr><td>{escape(label)}</td><td style="text-align:left">{tokens}</td></tr>')
        body = f"<table>{''.join(rows)}</table><p>{escape(self._footer)}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def visible(text: str) -> str:
    """Text with its line breaks and control characters spelled out."""
    return "".join(mark if mark.isprintable() else repr(mark)[1:-1] for mark in text)


def _token_html(text: str, marked: bool) -> str:
    colour = "#f5a62366" if marked else "#8882"
    return f'<code style="white-space:pre;margin:1px;display:inline-block;background:{colour}">{escape(text)}</code>'


def _pairs(example: Encoded, other: Sequence[int]) -> Iterator[_Piece]:
    """Each token of the prompt with its partner, and in their places the tokens that have none."""
    our_pieces, their_pieces = (list(map(visible, example.speller.spelled(ids))) for ids in (example.tokens, other))
    for link in example.counterparts.links:
        for here, there in reversed(list(zip_longest(link.ours[::-1], link.theirs[::-1]))):
            ours = "∅" if here is None else our_pieces[here]
            theirs = "∅" if there is None else their_pieces[there]
            is_same = here is not None and there is not None and example.tokens[here] == other[there]
            yield (ours, False) if is_same else (f"{ours}↔{theirs}", True)


def _lines(example: Encoded) -> Iterator[tuple[str, list[_Piece]]]:
    def pieces(tokens: Sequence[int], marked: Sequence[int] = ()) -> list[_Piece]:
        return [(visible(text), index in marked) for index, text in enumerate(example.speller.spelled(tokens))]

    yield f"prompt ({len(example.tokens)})", pieces(example.tokens, example.spans.get("key", ()))
    other = example.counterfactual
    if other is not None and example.lines_up:
        yield f"counterfactual ({len(other)})", pieces(other, changed_tokens(other, example.tokens))
    elif other is not None:
        partners = example.counterparts.partner.items()
        same = {there for here, there in partners if example.tokens[here] == other[there]}
        yield f"counterfactual ({len(other)})", pieces(other, [at for at in range(len(other)) if at not in same])
        yield "pairs" if example.align else "pairs if align=True", list(_pairs(example, other))
    for role, options in ("answer", example.answers), ("foil", example.foils):
        for option in options[:3]:
            yield role, pieces(option)
        if options[3:]:
            yield role, [(f"and {len(options) - 3} more", False)]
    prompt = pieces(example.tokens)
    for name, positions in example.spans.items():
        yield f"span {visible(name)} {list(positions)}", [prompt[position] for position in positions]
