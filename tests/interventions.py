"""Any patch by bare hooks, from the documented definitions. A prompt here is a list of token ids."""

from dataclasses import dataclass
from unittest import mock

import reference
import tiny
import torch

import patchkit as pk


def encode(text):
    return tiny.tokenizer().encode(text)


@dataclass
class Text:
    """A prompt, whose key is the one word that stands between `before` tokens and `after` tokens."""

    ids: list
    before: int
    after: int

    def find(self, at):
        count = len(self.ids)
        key = list(range(self.before, count - self.after))
        named = {"all": list(range(count)), "last": [count - 1], "key": key, "key.last": key[-1:], "key.first": key[:1]}
        return named[at] if isinstance(at, str) else [at % count]


def texts(example):
    """The prompt and the counterfactual. The key reaches from their first difference to their last."""
    clean, corrupted = encode(example.prompt), encode(example.counterfactual)
    before, after = (
        next(i for i, (a, b) in enumerate(zip(clean[::step], corrupted[::step], strict=False)) if a != b)
        for step in (1, -1)
    )
    return Text(clean, before, after), Text(corrupted, before, after)


def mean(model, examples, patch, by):
    """A function from a position to the [unit, feature] that it gets."""
    rows = []
    for example in examples:
        text = texts(example)[0]
        units = reference.recorded(model, text.ids, [(patch.site, patch.layer)])[patch.site, patch.layer]
        rows.append((torch.stack(units, 1), [p for p in text.find(patch.at) if p]))
    if by:
        return lambda position: torch.stack([values[position] for values, _ in rows]).mean(0)
    first = torch.stack([values[0] for values, _ in rows]).mean(0)
    later = [values[positions].mean(0) for values, positions in rows if positions]
    return lambda position: torch.stack(later).mean(0) if position else first


def counted(text, tail, positions):
    """Each token that is patched, with the position that it counts as."""
    last = len(text.ids) - 1
    return [(p, p) for p in positions] + [(last + 1 + i, last) for i in range(len(tail))] * (last in positions)


class Run:
    """One prompt and continuation under the given patches."""

    def __init__(self, model, examples, example, text, tail, given):
        self.model, self.examples, self.example, self.text, self.tail = model, examples, example, text, tail
        self.given = given

    def like(self, text):
        return Run(self.model, self.examples, self.example, text, self.tail, self.given)

    def _with(self, call, patches, **sources):
        actions, cuts = [], []
        for patch, own in [*((patch, {}) for patch in self.given), *((patch, sources) for patch in patches)]:
            value = own.get("ablation") if patch.value is None else patch.value
            if patch.keys is not None and isinstance(value, pk.ZeroAblation):
                cuts.append(patch)
            else:
                actions.append((patch.site, patch.layer, self._action(patch, value, **own)))
        softmax, layers = torch.nn.functional.softmax, iter(range(99))

        def cut(scores, *args, **kwargs):
            layer = next(layers) if scores.ndim == 4 else None
            for patch in (patch for patch in cuts if patch.layer == layer):
                scores = scores.clone()
                for query, _ in counted(self.text, self.tail, self.text.find(patch.at)):
                    keys = [key for key, _ in counted(self.text, self.tail, self.text.find(patch.keys))]
                    scores[0, slice(None) if patch.unit is None else patch.unit, query, keys] = -torch.inf
            return softmax(scores, *args, **kwargs)

        with mock.patch("torch.nn.functional.softmax", cut):
            return call(self.model, self.text.ids + self.tail, actions)

    def logprobs(self, patches=(), **sources):
        return self._with(reference.run, patches, **sources)

    def activation(self, patch):
        tap = patch.site, patch.layer
        found = self._with(lambda model, tokens, actions: reference.recorded(model, tokens, [tap], actions), ())
        return torch.stack(found[tap], 1)

    def _action(self, patch, value, other=None, clean=None, donor=None, ablation=None):
        positions = self.text.find(patch.at)
        origin = (ablation or other) if hasattr(value, "basis") else value
        if isinstance(origin, pk.MeanAblation):
            group = [e for e in self.examples if origin.by is None or e.meta[origin.by] == self.example.meta[origin.by]]
            row_at = mean(self.model, group, patch, origin.by)
            rows = {token: row_at(position) for token, position in counted(self.text, self.tail, positions)}
        elif isinstance(origin, pk.ResampleAblation):
            later = [p for p in donor.text.find(patch.at) if p] or [1]
            later = later[:1] * len(positions) + later
            partners = [there if own else 0 for own, there in zip(positions, later[-len(positions) :], strict=True)]
            rows = self._taken(patch, donor, positions, partners)
        elif isinstance(origin, pk.ZeroAblation | torch.Tensor) or (other is None and not isinstance(origin, str)):
            rows = dict.fromkeys(token for token, _ in counted(self.text, self.tail, positions))
        else:
            source = self if isinstance(value, str) and (value == "clean") == (self is clean) else other
            rows = self._taken(patch, source, positions, source.text.find(patch.at))

        def write(units):
            chosen = range(len(units)) if patch.unit is None else [patch.unit]
            for token, row in rows.items():
                current = torch.cat([units[unit][token].reshape(-1) for unit in chosen])
                theirs = None if row is None else torch.cat([row[unit].reshape(-1) for unit in chosen])
                new = self._new(patch, value, current, theirs)
                for unit, piece in zip(chosen, new.view(len(chosen), -1), strict=True):
                    units[unit][token] = piece.view(units[unit][token].shape)

        return write

    def _taken(self, patch, source, positions, partners):
        values, rows = source.activation(patch), {}
        for token, position in counted(self.text, self.tail, positions):
            partner = partners[positions.index(position)]
            rows[token] = values[partner + (token - position) * (partner == len(source.text.ids) - 1)]
        return rows

    def _new(self, patch, value, current, theirs):
        if isinstance(value, torch.Tensor):
            return (value if value.ndim == 1 else value[self.examples.index(self.example)]).to(current)
        if callable(value):
            return value(current[None], None if theirs is None else theirs[None])[0]
        theirs = torch.zeros_like(current) if theirs is None else theirs
        if hasattr(value, "basis"):
            span = value.basis.matrix.to(current)
            return current + (theirs - current) @ torch.linalg.pinv(span) @ span
        if patch.keys is not None:
            heads = self.model.config.num_attention_heads if patch.unit is None else 1
            named = torch.zeros(len(current) // heads, dtype=torch.bool, device=current.device)
            named[[key for key, _ in counted(self.text, self.tail, self.text.find(patch.keys))]] = True
            return theirs.where(named.repeat(heads), current)
        return theirs


def gap(model, examples, example, patches, *, direction="denoise", ablation=None, given=(), donor=None):
    """log P(answer) − log P(foil) in the patched run."""
    clean_text, corrupted_text = texts(example)

    def patched_run(base, _, prompt):
        own = corrupted_text if direction == "denoise" else clean_text
        clean = Run(model, examples, example, clean_text, base[len(own.ids) :], given)
        corrupted = None if ablation else clean.like(corrupted_text)
        run, other = (corrupted, clean) if direction == "denoise" else (clean, corrupted)
        drawn = donor and clean.like(texts(donor)[0])
        logprobs = run.logprobs(patches, other=other, clean=clean, donor=drawn, ablation=ablation)
        return torch.cat([logprobs.new_zeros(prompt - 1, logprobs.shape[1]), logprobs[len(own.ids) - 1 :]])

    answer, foil = reference.scored(example, direction, patched_run)
    return answer - foil
