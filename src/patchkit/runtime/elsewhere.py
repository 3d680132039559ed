"""The tables of `From`: activations of another model, task, layer or position."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.models.quantization import quantizes_activations
from patchkit.models.sites import Activation
from patchkit.naming import describe_value
from patchkit.planning.ragged import Ids, PerTarget, Ragged
from patchkit.planning.tree import TokenTree
from patchkit.planning.where import CONTINUATION, Targets, Where
from patchkit.runtime.audit import extreme_examples
from patchkit.runtime.cases import Case, Text, counterfactual_pairs
from patchkit.runtime.cells import as_where
from patchkit.runtime.chunk import AlongTable, Chunk, Needs
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import Store, StoreKey
from patchkit.runtime.engine import PLAIN, Engine
from patchkit.runtime.patching import Use
from patchkit.runtime.placement import PatchedRuns
from patchkit.runtime.runner import Runner
from patchkit.runtime.supplied import rows_by_token, served_tokens
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.values import Elsewhere

Token = int | Ids  # of a run: a position in the prompt, or the continuation up to and including it


class FromTable:
    """The other side of a `From`. It runs clean and without the given patches."""

    def __init__(self, source: Elsewhere, uses: Sequence[Use], runner: Runner) -> None:
        self.key = StoreKey(source, 0)
        self._origin = origin = source.origin
        self._name = describe_value(origin)
        self._uses = uses
        if runner.patching.donors and any(use.is_given for use in uses):
            raise PatchkitError(
                f"A given {self._name} has nothing for the prompts that ResampleAblation draws. Use another ablation."
            )
        try:
            self.other = runner.open_other(origin.model, origin.task, source.reads_along)
            self.their_tap = {tap: self._find_tap(tap, runner) for use in uses for tap in use.taps}
        except PatchkitError as error:
            raise PatchkitError(f"For the value {self._name}: {error}") from error
        tiers = [self.other.engine.on(self.other.tiers[0]).reference.tier, PLAIN]
        self._on_whole_prompts = replace(self.other, tiers=tiers, dropped_tiers={})

    def _find_tap(self, tap: Tap, runner: Runner) -> Tap:
        layer = tap.layer if self._origin.layer is None else self.other.shape._from_zero(self._origin.layer)
        places = runner.engine.sites.places[tap], self.other.engine.sites.place(tap.site, layer)
        ours, theirs = ((place.units, place.features) for place in places)
        if ours != theirs:
            raise PatchkitError(
                f"{tap.site} of layer {layer} has {theirs[0]} × {theirs[1]} numbers there, and the patch needs "
                f"{ours[0]} × {ours[1]}. Read it with activations, map it to that width, and give the array."
            )
        return Tap(tap.site, layer)

    @property
    def row_bytes(self) -> int:
        places = self.other.engine.sites.places
        return sum(4 * places[tap].stored_size for tap in {*self.their_tap.values()})

    def matching(self, engine: Engine) -> Runner:
        """The other side's runner, in an arithmetic that is no coarser than this engine's."""
        if not engine.arithmetic.is_reduced:
            return self.other.in_float32()
        own = self.other.engine
        arithmetic = replace(own.arithmetic, autocast=engine.arithmetic.autocast, products=engine.arithmetic.products)
        return self.other.with_engine(replace(own, arithmetic=arithmetic))

    def _activations(
        self, engine: Engine, cases: Sequence[Case], wanted: Sequence[Sequence[Token]], *, audited: bool
    ) -> dict[Tap, Activation]:
        """A row for each of the tokens that are wanted of each case, under the taps of the patches."""
        taps = sorted({*self.their_tap.values()})
        rows = Ragged(np.array([*map(len, wanted)]))
        key = StoreKey("wanted", rows.total)
        number_of = {id(case): number for number, case in enumerate(cases)}  # one example may be in several
        store = Store()

        def keep(chunk: Chunk) -> Sequence[Case]:
            self._check_one_reading(chunk)
            numbers = [number_of[id(case)] for case in chunk.cases]
            nodes: list[int] = []
            for run, number in enumerate(numbers):
                first = chunk.tree.nodes.starts[chunk.tree.sequences.starts[run]]
                node_of = {token: node for node, token in enumerate(_tokens_of(chunk.tree, run), first)}
                nodes += map(node_of.__getitem__, wanted[number])
            stored_row = chunk.stored.row[nodes]
            _, row = rows.items(np.array(numbers))
            indices = Indices([stored_row, row])
            for tap in taps:
                table = chunk.table(tap)
                on_device = partial(indices, device=table.device)
                store.record(key, tap, on_device(row), table.index_select(0, on_device(stored_row)))
            return chunk.cases

        runner = self._on_whole_prompts.with_engine(self.matching(engine).engine)
        runner.on_fastest_tier(lambda own: own.read(cases, Needs(taps, reads_logits=False), keep, audited=audited))
        return {ours: store[key, theirs].to(engine.device) for ours, theirs in self.their_tap.items()}

    def _check_one_reading(self, chunk: Chunk) -> None:
        """A prompt's token gets one row, whichever answer follows."""
        sequences = chunk.tree.sequences.counts
        if sequences.max() > 1 and quantizes_activations(chunk.engine.model):
            example = chunk.cases[int(sequences.argmax())].example
            raise PatchkitError(
                f"{example.name}: the model of {self._name} quantizes activations, and so reads the prompt differently "
                "before each of its answers and foils. Give From an at=, which reads the prompt alone, or quantize "
                "that model's weights only."
            )

    def _own_partners(self, text: Text, where: Where) -> Sequence[int]:
        """For each token that the patch covers, the same one in the example's clean prompt."""
        where, tokens = served_tokens(text, where)
        if not text.is_counterfactual:
            return tokens
        pairs = sorted((other, own) for own, other in counterfactual_pairs(text.example, where))
        if [other for other, _ in pairs] != list(tokens):
            raise PatchkitError(
                f"{text.example.name}: {self._name} reads the prompt, which has no single token for each that the "
                f"patch at {where} covers in the counterfactual. Patch where both have a position, such as 'last', or "
                'in the clean run, with direction="noise".'
            )
        return [own for _, own in pairs]


class StoredFrom(FromTable):
    """Of another task, layer or position. There is a row for each token that some patch takes."""

    def __init__(self, source: Elsewhere, uses: Sequence[Use], runner: Runner) -> None:
        super().__init__(source, uses, runner)
        self._at = None if self._origin.at is None else as_where(self._origin.at)
        if self._at:
            self._at.check()
            if CONTINUATION in self._at.named:
                raise PatchkitError(f"{self._name} reads prompts alone. Move the tokens that follow into the prompt.")
        self._prompts = {example.index: example for example in self.other.encoded.examples}
        if len(self.other.task) not in (1, len(runner.task)):
            raise PatchkitError(
                f"The task of {self._name} has {len(self.other.task)} rows. Give it one for each of the "
                f"{len(runner.task)} that it feeds, or one for all."
            )

        taken: dict[int, set[int]] = {}  # the positions of each prompt
        for use in uses:
            for text in runner.patching.patched_texts(use):
                own = taken.setdefault(self._prompt_for(text.example).index, set())
                own.update(position for where in use.wheres for position in self._partners(text, where))
        self._taken = {index: sorted(positions) for index, positions in taken.items()}
        tokens = [(index, position) for index, positions in self._taken.items() for position in positions]
        self._row = {token: row for row, token in enumerate(tokens)}
        if (size := len(tokens) * self.row_bytes) > runner.engine.budget.free:
            raise PatchkitError(
                f"{self._name} needs {size / 2**30:.1f} GiB for its activations, which is more than is free. Choose "
                "fewer layers=, positions or examples."
            )

    def _prompt_for(self, example: Encoded) -> Encoded:
        index = example.index if len(self.other.task) > 1 else 0
        if index not in self._prompts:
            raise PatchkitError(f"{example.name}: row {index} of the task of {self._name} is invalid. Mend that row.")
        return self._prompts[index]

    def of_example(self, example: Encoded) -> Hashable:
        prompt = self._prompt_for(example)
        return prompt.tokens, frozenset(prompt.spans.items())

    def _partners(self, text: Text, where: Where) -> Sequence[int]:
        if self._at is None and self._origin.task is None:
            return self._own_partners(text, where)
        where, ours = served_tokens(text, where)
        try:
            theirs = Text(self._prompt_for(text.example)).positions(self._at or where)
        except PatchkitError as error:
            raise PatchkitError(f"For the value {self._name}: {error}") from error
        if len(theirs) not in (1, len(ours)):
            raise PatchkitError(
                f"{text.example.name}: {self._name} selects {len(theirs)} tokens, and the patch at {where} covers "
                f"{len(ours)}. Give From an at= of one token, such as 'span.last', or of as many as the patch."
            )
        return theirs

    def _rows_at(self, example: Encoded, text: Text, where: Where) -> list[int]:
        index = self._prompt_for(example).index
        return [self._row[index, position] for position in self._partners(text, where)]

    def rows(
        self, runs: PatchedRuns, wheres: Sequence[Where], run: PerTarget, where: PerTarget, targets: Targets
    ) -> PerTarget:
        return rows_by_token(runs, wheres, self._uses, self._rows_at, targets)

    def fill(self, runner: Runner) -> dict[Tap, Activation]:
        cases = [Case.of_prompt(self._prompts[index]) for index in self._taken]
        return self._activations(runner.engine, cases, list(self._taken.values()), audited=True)


class AlongFrom(FromTable, AlongTable):
    """Of another model, which reads each chunk's clean runs. Row i is its activation at node i of the chunk's tree."""

    def __init__(self, source: Elsewhere, uses: Sequence[Use], runner: Runner) -> None:
        super().__init__(source, uses, runner)
        if runner.patching.new_tokens > 1 and self.other.engine.sites.vocabulary < runner.engine.sites.vocabulary:
            raise PatchkitError(
                f"The model of {self._name} has fewer tokens than this one may write, so it cannot read along. Give "
                "From an at=, which takes the prompt's activations alone."
            )
        for use in uses:
            for text in runner.patching.patched_texts(use):
                for where in use.wheres:
                    self._own_partners(text, where)

    def rows(
        self, runs: PatchedRuns, wheres: Sequence[Where], run: PerTarget, where: PerTarget, targets: Targets
    ) -> PerTarget:
        tree = runs.tree
        sequence = tree.sequences.items(runs.run)[1][targets.of.owner // len(wheres)]
        clean = tree.clean[sequence]
        past_prompt = targets.rank - tree.prompt_length[sequence]
        partner = rows_by_token(runs, wheres, self._uses, lambda _, *place: self._own_partners(*place), targets)
        return tree.node(clean, np.where(past_prompt >= 0, tree.prompt_length[clean] + past_prompt, partner))

    def fill(self, runner: Runner) -> dict[Tap, Activation]:
        """Nothing is known before a chunk is. A few examples are audited, to find the tier for all chunks."""
        extremes = extreme_examples(runner.cases)
        cases = [case for case in runner.cases if case.example.index in extremes]
        self._activations(runner.engine, cases, [[0]] * len(cases), audited=True)
        return {}

    def read_along(self, chunk: Chunk) -> Store:
        cases = [case._replace(samples=()) for case in chunk.cases]
        wanted = [_tokens_of(chunk.tree, run) for run in range(len(cases))]
        rows = self._activations(chunk.engine, cases, wanted, audited=False)
        return Store({(self.key, tap): own for tap, own in rows.items()})


def from_table(source: Elsewhere, uses: Sequence[Use], runner: Runner) -> StoredFrom | AlongFrom:
    return (AlongFrom if source.reads_along else StoredFrom)(source, uses, runner)


def _tokens_of(tree: TokenTree, run: int) -> list[Token]:
    """Its nodes, named alike however a tier lays out answers that fork."""
    tokens: list[Token] = []
    for sequence in range(tree.sequences.total)[tree.sequences.span(run)]:
        length = int(tree.prompt_length[sequence])
        tokens += range(length)
        nodes = tree.nodes.span(sequence)
        read: Ids = ()
        for position, token in zip(tree.position[nodes][length:], tree.token[nodes][length:].tolist(), strict=True):
            read = (*read[: position - length], token)
            tokens.append(read)
    return tokens
