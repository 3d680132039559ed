"""Any patch by bare hooks, from the documented definitions. A prompt here is a list of token ids."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations, count

import reference
import tiny
import torch
import xarray
from tiny import STR

import patchkit as pk

STOPS_EARLY = "onward="
NO_OTHER_RUN = "no other run"
UNCLEAR = "align=True"
CLASH = "different values to the same place"
NO_KEYS_LEFT = "nothing left to attend to"
OTHER_COLUMNS = "columns of their patterns"
STORED_PATTERN = "pattern cannot take"
ONLY_FIRST_TOKENS = "nothing but first tokens"
OTHER_LENGTH = "do not line up"
OTHER_POSITIONS = "the patch at .* covers"
NOT_FOR_DONORS = "that ResampleAblation draws"


def encode(text):
    return tiny.tokenizer().encode(text)


def listed(at):
    """The entries of `at`. A slice lists its indices."""
    if isinstance(at, list | tuple):
        return [entry for part in at for entry in listed(part)]
    if isinstance(at, slice):
        return list(range(at.start, at.stop or 0, at.step or 1))
    if isinstance(at, str) and ":" in at:  # as a `Patch` holds a slice
        return listed(slice(*(int(end or 0) for end in at.split(":"))))
    return [at]


def names_the_end(at):
    return any(entry in ("last", -1, "all") for entry in listed(at))


@dataclass(frozen=True)
class Text:
    """A prompt in pieces. Piece i of a counterfactual stands for piece i of its prompt."""

    pieces: tuple
    names: tuple

    @property
    def ids(self):
        return [token for piece in self.pieces for token in piece]

    @property
    def last(self):
        return len(self.ids) - 1

    def parts(self, name=None):
        """The positions of each piece, or of each piece of a span."""
        positions = count()
        parts = [[next(positions) for _ in piece] for piece in self.pieces]
        return [part for part, own in zip(parts, self.names, strict=True) if name in (None, own)]

    def find(self, at):
        return sorted({position for entry in listed(at) for position in self._find(entry)})

    def _find(self, entry):
        if isinstance(entry, int):
            return [range(len(self.ids))[entry]]
        if entry in ("all", "last", "continuation"):
            return {"all": range(len(self.ids)), "last": [self.last], "continuation": []}[entry]
        name, _, end = entry.partition(".")
        span = [position for part in self.parts(name) for position in part]
        return {"": span, "first": span[:1], "last": span[-1:], "next": [span[-1] + 1]}[end]


def marked(text, answer, foil, **meta):
    """The example for "the[ cat| big dog] sat on{ a mat}", in which the key is in brackets and "noun" in braces."""
    prompt, counterfactual = (re.sub(r"[{}]", "", re.sub(r"\[(.*?)\|(.*?)\]", side, text)) for side in (r"\1", r"\2"))
    spans = {"noun": re.search(r"\{ ?(.*?)\}", text)[1]}
    meta = {"marked": text, **meta}
    return pk.Example(prompt, answer, counterfactual=counterfactual, foil=foil, spans=spans, meta=meta)


def texts(example):
    """The prompt and the counterfactual. Unless it is marked, the key reaches from first difference to last."""
    if "marked" in example.meta:
        return _marked_texts(example.meta["marked"])
    clean, corrupted = encode(example.prompt), encode(example.counterfactual or example.prompt)
    before, after = (
        next((i for i, (a, b) in enumerate(zip(clean[::step], corrupted[::step], strict=False)) if a != b), 0)
        for step in (1, -1)
    )
    cuts = [(ids[:before], ids[before : len(ids) - after], ids[len(ids) - after :]) for ids in (clean, corrupted)]
    return [Text(tuple(map(tuple, pieces)), ("", "key", "")) for pieces in cuts]


@cache
def _marked_texts(text):
    pieces = re.findall(r"\[.*?\]|\{.*?\}|[^[{]+", text)
    names = tuple({"[": "key", "{": "noun"}.get(piece[0], "") for piece in pieces)
    sides = [[piece.strip("[]{}").split("|")[side] for piece in pieces] for side in (0, -1)]
    return [Text(tuple(tuple(encode(piece)) for piece in side), names) for side in sides]


def pairs(clean, corrupted, entry, align):
    """(position in the prompt, position in the counterfactual) for one entry of `at`; None if that is unclear."""
    ours = clean.find(entry)
    is_from_start = entry == "all" or (isinstance(entry, int) and entry >= 0)
    is_span = entry in clean.names
    if is_from_start and clean.last == corrupted.last and not align:
        return list(zip(ours, ours, strict=True))
    if not is_from_start and not (is_span and [*map(len, clean.parts(entry))] != [*map(len, corrupted.parts(entry))]):
        return list(zip(ours, corrupted.find(entry), strict=True))
    if not align:
        return None
    both = zip(clean.parts(), corrupted.parts(), strict=True)
    return [(a, b) for own, other in both for a, b in zip(own[::-1], other[::-1], strict=False) if a in ours]


def mean(model, examples, patch, by, features=None):
    """A function from a position to the [unit, feature] that it gets, or to the means of `features`."""
    rows = []
    for example in examples:
        text = texts(example)[0]
        units = reference.recorded(model, text.ids, [(patch.site, patch.layer)])[patch.site, patch.layer]
        values = torch.stack(units, 1)
        if features:
            values = features.encode(values.flatten(1))[:, None]
        rows.append((values, [p for p in text.find(patch.at) if p]))
    if by:
        return lambda position: torch.stack([values[position] for values, _ in rows]).mean(0)
    first = torch.stack([values[0] for values, _ in rows]).mean(0)
    later = [values[positions].mean(0) for values, positions in rows if positions]
    return lambda position: torch.stack(later).mean(0) if position else first


def options(example):
    """The tokens of each answer, and of each foil."""
    length = len(encode(example.prompt))
    sides = [[side] if isinstance(side, str) else side for side in (example.answer, example.foil)]
    return [[encode(f"{example.prompt} {option}")[length:] for option in side] for side in sides]


def first_token_decides(example):
    answers, foils = options(example)
    undecided = [*encode(" "), *(foil[0] for foil in foils)]
    return any(answer[0] not in undecided for answer in answers)


def is_removal(value):
    return type(value).__name__ == "Removed"


def supplied(value, layer):
    """The tensor or array that a value holds for a layer, or else the value."""
    value = value.vector if isinstance(value, pk.Steer) else value
    value = value[layer] if isinstance(value, dict) else value
    return value.sel(layer=layer) if "layer" in getattr(value, "dims", ()) else value


def source_of(patch, corruption):
    """What a patch reads: "other", "clean", "corrupted", an ablation, a value that is its own source, or nothing."""
    if is_removal(patch.value):
        return pk.ZeroAblation()
    if isinstance(patch.value, pk.Steer | pk.From | xarray.DataArray):
        return patch.value
    if patch.value is None or hasattr(patch.value, "basis"):
        return "other" if corruption == STR else corruption
    if isinstance(patch.value, str | torch.Tensor | pk.ZeroAblation | pk.MeanAblation | pk.ResampleAblation):
        return patch.value
    return "other" if corruption == STR else None


def reads_along(source):
    return isinstance(source, pk.From) and (source.task, source.layer, source.at) == (None, None, None)


def goes_onward_by_default(source, at, *, covers_last, is_scored):
    if isinstance(source, pk.ResampleAblation) or getattr(source, "by", None):
        return False
    if isinstance(source, pk.From) and not reads_along(source):
        return False
    if "position" in getattr(getattr(source, "vector", source), "dims", ()):
        return False
    if isinstance(source, torch.Tensor | xarray.DataArray | pk.MeanAblation):
        return "all" in listed(at)
    return names_the_end(at) or (isinstance(source, str) and is_scored and covers_last)


@dataclass(frozen=True)
class Run:
    """One side of an example, and the tokens that it reads after the prompt."""

    example: pk.Example
    side: str
    tail: tuple
    is_scored: bool
    donor: pk.Example | None = None  # whose prompt is run in its place

    @cached_property
    def text(self):
        return texts(self.donor or self.example)[self.side == "corrupted"]

    @property
    def continuation(self):
        return [self.text.last + 1 + step for step in range(len(self.tail))]


class Experiment:
    """A sweep's runs, one at a time. `refusals` gathers a pattern for each message that it could be refused with."""

    def __init__(
        self, model, examples, corruption=STR, *, direction=None, given=(), donor=None, align=False, beside=()
    ):
        self.model = model
        self.examples = examples
        self.corruption = corruption
        self.beside = beside  # the other corruptions of a `compare`
        self.base = "corrupted" if corruption == STR and direction != "noise" else "clean"
        self.given = given
        self.donor = donor
        self.align = align
        self.refusals = set()
        self._means = {}

    def scores(self, example, patches=(), side=None):
        """log P(answer) and log P(foil)."""
        logprobs = cache(lambda tail: self.logprobs(example, tail, patches, side))
        return [
            float(torch.stack([logprobs(tuple(o[:-1]))[range(len(o)), o].sum() for o in own]).logsumexp(0))
            for own in options(example)
        ]

    def gap(self, example, patches=(), side=None):
        answer, foil = self.scores(example, patches, side)
        return answer - foil

    def generate(self, example, patches, new_tokens):
        tail = ()
        while len(tail) < new_tokens and tiny.tokenizer().eos_token_id not in tail:
            tail += (int(self.logprobs(example, tail, patches, is_scored=False)[-1].argmax()),)
        return list(tail)

    def logprobs(self, example, tail, patches=(), side=None, is_scored=True):
        """[position, token], from the last prompt token on."""
        run = Run(example, side or self.base, tail, is_scored)
        return self._forward(run, patches)[run.text.last :]

    def _forward(self, run, patches=(), reader=None):
        made = [(patch, True) for patch in self.given] + [(patch, False) for patch in patches]
        steps = defaultdict(list)
        cell = []
        # A cut comes before the softmax, and so before anything that is written into the pattern.
        for patch, is_given in sorted(made, key=lambda own: not self._is_cut(*own)):
            rows = self._rows(run, patch, is_given)
            steps[patch.site, patch.layer].append(self._action(run, patch, rows))
            if not is_given:
                cell.append((patch, rows))
        if any(self._clash(run, *two) for two in combinations(cell, 2)):
            self.refusals.add(CLASH)
        if reader:
            steps[reader[0]].append(reader[1])
        actions = [(*tap, lambda units, own=own: [step(units) for step in own]) for tap, own in steps.items()]
        return reference.run(self.model, [*run.text.ids, *run.tail], actions)

    def _activation(self, run, patch):
        """[position, unit, feature] under the given patches."""
        found = []
        self._forward(run, reader=((patch.site, patch.layer), lambda units: found.append(torch.stack([*units], 1))))
        return found[0]

    def _source(self, patch, is_given):
        return source_of(patch, None if is_given else self.corruption)

    def _is_cut(self, patch, is_given):
        return patch.keys is not None and isinstance(self._source(patch, is_given), pk.ZeroAblation)

    def _goes_onward(self, run, patch, is_given, positions):
        if "continuation" in listed(patch.at):
            return True
        if patch.onward is not None:
            return patch.onward
        covers_last = run.text.last in positions
        sources = [source_of(patch, own) for own in ([None] if is_given else [self.corruption, *self.beside])]
        goes = all(
            goes_onward_by_default(s, patch.at, covers_last=covers_last, is_scored=run.is_scored) for s in sources
        )
        if covers_last and not goes and run.is_scored and not first_token_decides(run.example):
            self.refusals.add(STOPS_EARLY)
        return goes

    def _refuse(self, message):
        self.refusals.add(message)
        return {}

    def _rows(self, run, patch, is_given):
        """Each token that is patched, with the [unit, feature] that the patch reads for it, if any."""
        source = self._source(patch, is_given)
        is_function = callable(patch.value) and not hasattr(patch.value, "basis")
        if source is None and not is_function:
            return self._refuse(NO_OTHER_RUN)
        if isinstance(source, str):
            return self._rows_of_run(run, patch, source)
        if patch.site == "pattern" and not isinstance(source, pk.ZeroAblation):
            return self._refuse(STORED_PATTERN)
        positions = self._own_positions(run, patch.at)
        rows = self._stored_rows(run, patch, source, positions)
        # A supplied value must have a row for the continuation even where no example has one.
        is_supplied = isinstance(supplied(source, patch.layer), xarray.DataArray | pk.From)
        if self._goes_onward(run, patch, is_given, positions) and (run.tail or is_supplied):
            if reads_along(source):
                clean = replace(run, side="clean")
                rows |= zip(run.continuation, self._elsewhere(clean, patch, source)[clean.continuation], strict=True)
            else:
                rows |= dict.fromkeys(run.continuation, self._repeated_row(run, patch, source, rows))
        return rows

    def _repeated_row(self, run, patch, source, rows):
        """What a stored value writes after the prompt."""
        if "continuation" in listed(patch.at):
            patch = replace(patch, at="last")
            rows = {}
        # That is never the mean of first tokens.
        if not rows or (isinstance(source, pk.MeanAblation) and not source.by):
            rows = self._stored_rows(run, patch, source, [run.text.last])
        return rows[max(rows)] if rows else None

    def _own_positions(self, run, at):
        """An index counts the tokens of the prompt, so in the counterfactual it means that token's partner."""
        if run.side != "corrupted":
            return run.text.find(at)
        indices = [entry for entry in listed(at) if isinstance(entry, int)]
        others = [entry for entry in listed(at) if entry not in indices]
        partnered = [position for index in indices for position in self._partners(run, index)]
        return sorted({*partnered, *run.text.find(others)})

    def _stored_rows(self, run, patch, source, positions):
        if isinstance(source, pk.MeanAblation):
            return self._mean_rows(run, patch, source, positions)
        if isinstance(source, pk.ResampleAblation) and run.side == "corrupted":
            # A donor stands in for the prompt, and reaches the counterfactual as the prompt's own tokens would.
            rows = self._donor_rows(run, patch, texts(run.example)[0].find(patch.at))
            partners = self._partners(run, patch.at)
            return {own: rows[partners[own]] for own in positions if own in partners}
        if isinstance(source, pk.ResampleAblation):
            return self._donor_rows(run, patch, positions)
        if isinstance(source, pk.From):
            return self._from_rows(run, patch, source, positions)
        if isinstance(array := supplied(source, patch.layer), xarray.DataArray):
            return self._array_rows(run, array, positions)
        return dict.fromkeys(positions)

    def _elsewhere(self, run, patch, source):
        """[position, unit, feature] with no patches at all."""
        tap = patch.site, patch.layer if source.layer is None else source.layer
        return torch.stack(reference.recorded(source.model or self.model, [*run.text.ids, *run.tail], [tap])[tap], 1)

    def _from_rows(self, run, patch, source, positions):
        if run.donor:
            return self._refuse(NOT_FOR_DONORS)
        rows = [*(source.task or self.examples)]
        other = Run(rows[self.examples.index(run.example) if len(rows) > 1 else 0], "clean", (), is_scored=False)
        if source.task is None and source.at is None:
            partners = self._partners(run, patch.at) if run.side == "corrupted" else {own: own for own in positions}
        else:
            theirs = other.text.find(patch.at if source.at is None else source.at)
            theirs = theirs * len(positions) if len(theirs) == 1 else theirs
            partners = dict(zip(positions, theirs, strict=True)) if len(theirs) == len(positions) else {}
        if not partners.keys() >= {*positions}:
            return self._refuse(OTHER_POSITIONS)
        values = self._elsewhere(other, patch, source)
        return {own: values[partners[own]] for own in positions}

    def _array_rows(self, run, array, positions):
        if "example" in array.dims:
            array = array.sel(example=self.examples.index(run.example))
        if "position" not in array.dims:
            entries = dict.fromkeys(positions, array)
        elif array.position.dtype == object:
            entries = {run.text.find(entry.position.item())[0]: entry for entry in array}
        else:
            read = [*array.dropna("position")]
            tokens = range(len(read)) if len(read) == run.text.last + 1 else positions
            entries = dict(zip(tokens, read, strict=True)) if len(tokens) == len(read) else {}
        if not entries.keys() >= {*positions}:
            return self._refuse(OTHER_POSITIONS)
        return {own: torch.tensor(entries[own].values, device=self.model.device) for own in positions}

    def _mean_rows(self, run, patch, ablation, positions):
        group = [*(ablation.over or self.examples)]
        if ablation.by:
            label = (run.donor or run.example).meta[ablation.by]
            group = [example for example in group if example.meta[ablation.by] == label]
            if any(texts(example)[0].last != run.text.last for example in group):
                return self._refuse(OTHER_LENGTH)
        key = patch.site, patch.layer, patch.at, id(patch.value), id(group[0])
        if key not in self._means:
            basis = getattr(patch.value, "basis", None)
            features = basis if isinstance(basis, pk.Features) else None
            # The patch is kept so that no later value gets its id.
            self._means[key] = patch, mean(self.model, group, patch, ablation.by, features)
        if not ablation.by and any(positions) and not any(any(texts(e)[0].find(patch.at)) for e in group):
            return self._refuse(ONLY_FIRST_TOKENS)
        return {position: self._means[key][1](position) for position in positions}

    def _donor_rows(self, run, patch, positions):
        donor = texts(self.donor)[0]
        values = self._activation(Run(run.example, "clean", run.tail, is_scored=False, donor=self.donor), patch)
        later = [position for position in donor.find(patch.at) if position] or [1]
        partners = (later[:1] * len(positions) + later)[len(later) :]
        return {own: values[there if own else 0] for own, there in zip(positions, partners, strict=True)}

    def _rows_of_run(self, run, patch, side):
        if side == "corrupted" and self.corruption != STR:
            return self._refuse(NO_OTHER_RUN)
        if side == self.base:
            other = run
            partners = {position: position for position in self._own_positions(run, patch.at)}
        else:
            other = replace(run, side="corrupted" if self.base == "clean" else "clean")
            partners = self._partners(run, patch.at)
            columns = self._partners(run, patch.keys) if patch.keys is not None else {}
            has_moved = any(own != there for own, there in [*partners.items(), *columns.items()])
            if patch.site == "pattern" and (has_moved or other.text.last != run.text.last):
                return self._refuse(OTHER_COLUMNS)
        if self._goes_onward(run, patch, False, partners):
            partners |= dict(zip(run.continuation, other.continuation, strict=True))
        values = self._activation(other, patch)
        return {own: values[there] for own, there in partners.items()}

    def _partners(self, run, at):
        """From positions of the patched run to those of the other."""
        partners = {}
        for entry in listed(at):
            found = pairs(*texts(run.example), entry, self.align)
            if found is None:
                self.refusals.add(UNCLEAR)
            for pair in found or ():
                own, there = pair if run.side == "clean" else pair[::-1]
                if partners.setdefault(own, there) != there:
                    self.refusals.add(CLASH)
        return partners

    def _keys(self, run, patch):
        is_onward = names_the_end(patch.keys) or "continuation" in listed(patch.keys)
        return self._own_positions(run, patch.keys) + (run.continuation if is_onward else [])

    def _clash(self, run, first, second):
        """Whether two patches of a cell, each with its rows, write different values to one place."""
        (a, our_rows), (b, their_rows) = first, second
        if isinstance(a.value, pk.Steer) or isinstance(b.value, pk.Steer):
            return False
        sources = [self._source(patch, False) for patch in (a, b)]
        sources = ["other" if isinstance(s, str) and s != self.base else s for s in sources]
        is_one_place = (a.site, a.layer) == (b.site, b.layer) and (None in (a.unit, b.unit) or a.unit == b.unit)
        is_combined = any(callable(patch.value) or hasattr(patch.value, "basis") for patch in (a, b))
        if not is_combined and all(isinstance(s, str | pk.ZeroAblation) for s in sources) and sources[0] == sources[1]:
            if sources[0] == "other" and is_one_place:
                self._partners(run, [a.at, b.at])  # one token cannot take two
            return False
        keys_meet = a.keys is None or b.keys is None or {*self._keys(run, a)} & {*self._keys(run, b)}
        return is_one_place and keys_meet and our_rows.keys() & their_rows

    def _action(self, run, patch, rows):
        if patch.keys is not None:
            keys = self._keys(run, patch)

        def write(units):
            chosen = [*units] if patch.unit is None else [units[patch.unit]]
            for token, row in rows.items():
                if row is not None and patch.unit is not None:
                    row = row[patch.unit][None]
                current = torch.stack([unit[token] for unit in chosen])
                if patch.keys is None:
                    new = self._new(run, patch, current.flatten(), None if row is None else row.flatten())
                elif row is None:
                    new = self._cut(current, keys, token)
                else:
                    new = current.clone()
                    new[:, keys] = row[:, keys]
                for unit, piece in zip(chosen, new.view(current.shape), strict=True):
                    unit[token] = piece

        return write

    def _cut(self, weights, keys, query):
        """A softmax without some keys is the same as the other weights, scaled to sum to one."""
        rest = weights.clone()
        rest[:, keys] = 0
        # An attention sink can take all of a window that is cut, but not all of the prompt.
        if {*keys}.issuperset(range(query + 1)) or (rest.sum(1) == 0).any():
            self.refusals.add(NO_KEYS_LEFT)
            return weights
        return rest / rest.sum(1, keepdim=True)

    def _new(self, run, patch, current, theirs):
        value = patch.value
        basis = getattr(value, "basis", None)
        if isinstance(tensor := supplied(value, patch.layer), torch.Tensor):
            theirs = (tensor if tensor.ndim == 1 else tensor[self.examples.index(run.example)]).to(current)
        if isinstance(value, pk.Steer):
            return current + value.strength * theirs
        if isinstance(basis, pk.Features):
            ours = basis.encode(current[None])
            if theirs is None:
                features = torch.zeros_like(ours)
            else:
                features = theirs[None] if isinstance(self.corruption, pk.MeanAblation) else basis.encode(theirs[None])
            return current + (basis.decode(features) - basis.decode(ours))[0]
        if callable(value):
            return value(current[None], None if theirs is None else theirs[None])[0]
        theirs = torch.zeros_like(current) if theirs is None else theirs
        if basis is not None:
            span = basis.matrix.to(current)
            return current + (theirs - current) @ torch.linalg.pinv(span) @ span
        return theirs


def gap(model, examples, example, patches, *, direction="denoise", ablation=None, **how):
    """log P(answer) − log P(foil) in the patched run of a sweep that is not to be refused."""
    experiment = Experiment(model, examples, ablation or STR, direction=direction, **how)
    found = experiment.gap(example, patches)
    assert not experiment.refusals
    return found
