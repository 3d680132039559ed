"""Planning against brute force, without a model. A token is known by its history: itself and its ancestors."""

from dataclasses import replace
from itertools import groupby, product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from patchkit.planning.answers import ANSWER, ANY_OTHER, FOIL, UNREAD, Answers, Forks, answer_tree, finest_reads
from patchkit.planning.batches import Sequences, attention_rows, row_batches, stream_batches
from patchkit.planning.ragged import NEVER, Ragged, evenly, groups, stretches
from patchkit.planning.tree import PADDING, grow_tree
from patchkit.sites import FROM_EMBEDDINGS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
ALPHABET = 1, 2, 3  # so few that prefixes are often shared
FORKS, BUDGETS = st.sampled_from(Forks), st.sampled_from([1, 7, 40, 1000])


def sequences(most):
    return st.lists(st.sampled_from(ALPHABET), min_size=1, max_size=most).map(tuple)


def begins(sequence, prefix):
    return sequence[: len(prefix)] == prefix


@st.composite
def sides(draw):
    """Answers and foils as encoding leaves them: within a side, none continues another."""
    options = draw(st.lists(sequences(3), min_size=1, max_size=5, unique=True))
    count = draw(st.integers(1, len(options)))
    return tuple(
        tuple(o for o in side if not any(o != other and begins(o, other) for other in side))
        for side in (options[:count], options[count:])
    )


@st.composite
def trees(draw, forks):
    """A tree, and each of its runs' prompt and sides. A sample changes a prompt from some position on."""
    prompts = draw(st.lists(sequences(draw(st.sampled_from([5, 50]))), min_size=1, max_size=4))
    options = [draw(sides()) for _ in prompts]
    example = np.array(sorted(draw(st.lists(st.integers(0, len(prompts) - 1), max_size=5))), dtype=int)
    change = np.array([draw(st.integers(0, len(prompts[e]) - 1)) for e in example], dtype=int)
    prompts += [(*prompts[e][:c], 10 + n, *prompts[e][c + 1 :]) for n, (e, c) in enumerate(np.c_[example, change])]
    answers = Answers.of([answer_tree(*own, forks) for own in options])
    run_example, shareable = np.r_[: len(options), example], np.r_[[*map(len, prompts[: len(options)])], change]
    tree = grow_tree(prompts, run_example, shareable, answers, share=forks is Forks.TREE)
    return tree, prompts, answers


def histories(tokens, depths):
    """Of nodes in depth-first order."""
    found = [()]
    for token, depth in zip(tokens.tolist(), depths.tolist(), strict=True):
        found.append((*found[-1][:depth], token))
    return found[1:]


def node_histories(tree):
    return histories(tree.token[:-1], tree.position[:-1])


@seeded
@given(st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=6), st.data())
def test_ragged_segments(segments, data):
    ragged, values = Ragged.flatten(segments)
    assert [values[ragged.span(n)].tolist() for n in range(len(segments))] == segments
    places = [[n, rank] for n, segment in enumerate(segments) for rank in range(len(segment))]
    assert np.c_[ragged.owner, ragged.rank].tolist() == places
    assert ragged.least(values).tolist() == [min(segment, default=NEVER) for segment in segments]
    chosen = data.draw(st.lists(st.integers(0, len(segments) - 1)))
    which, item = ragged.items(np.array(chosen, dtype=int))
    assert np.c_[which, values[item]].tolist() == [[n, v] for n, c in enumerate(chosen) for v in segments[c]]


@seeded
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 5))
def test_runs_groups_and_even_pieces(keys, most):
    array, alike = np.array(keys), [list(run) for _, run in groupby(keys)]
    assert stretches(array).counts.tolist() == [*map(len, alike)]
    assert stretches(array).reduce(np.add, array).tolist() == [*map(sum, alike)]
    places = [(key, [n for n, other in enumerate(keys) if other == key]) for key in sorted({*keys})]
    assert [(key, where.tolist()) for key, where in groups(array)] == places
    pieces = evenly(array, most)
    sizes = [*map(len, pieces)]
    assert np.concatenate(pieces).tolist() == keys
    assert max(sizes) <= min(most, min(sizes) + 1) and (len(pieces) - 1) * most < len(keys)


def read_histories(tree):
    """What follows the prompt at each read of an answer tree."""
    token, depth, _, read = tree.nodes.T
    found = [(number, history[1:]) for number, history in zip(read, histories(token, depth), strict=True)]
    assert sorted(read[read != UNREAD]) == [*range(tree.reads)]
    return dict(found)


@seeded
@given(sides(), FORKS)
def test_a_text_counts_once_for_the_longest_option_that_it_begins_with(options, forks):
    tree = answer_tree(*options, forks)
    after, barred = read_histories(tree), tree.barred.tolist()
    labelled = [(option, side) for side, own in zip((ANSWER, FOIL), options, strict=True) for option in own]
    forms = [[*steps] for _, steps in groupby(tree.steps.tolist(), lambda step: step[0])]

    def is_met(text, step, read, token):
        is_allowed = [read, text[step]] not in barred if token == ANY_OTHER else text[step] == token
        assert not is_allowed or after[read] == text[:step]
        return is_allowed

    for text in product((*ALPHABET, 4), repeat=3):
        met = [form[0][2] for form in forms if all(is_met(text, s, read, token) for _, s, _, read, token in form)]
        assert met == [side for _, side in sorted(pair for pair in labelled if begins(text, pair[0]))[-1:]]


@seeded
@given(sides(), FORKS)
def test_reads_line_up_between_tiers_and_the_first_emit_the_answer(options, forks):
    tree, apart = answer_tree(*options, forks), answer_tree(*options, Forks.APART)
    own, finest = read_histories(tree), read_histories(apart)
    assert [own[read] for read in finest_reads(*options, forks)] == [finest[read] for read in range(apart.reads)]
    assert tree.emitting == apart.emitting
    for answer in options[0]:
        assert [own[read] for read in range(tree.emitting)] == [answer[:size] for size in range(tree.emitting)]
        assert not tree.emitting or tree.emitting == len(answer) + any(begins(foil, answer) for foil in options[1])


@seeded
@given(FORKS.flatmap(trees))
def test_the_tree_holds_each_run_and_shares_only_equal_histories(planned):
    tree, prompts, answers = planned
    history, in_slot = node_histories(tree), {}
    for run, prompt in enumerate(prompts):
        _, nodes = tree.nodes.items(tree.sequences.items(np.array([run]))[1])
        assert all(begins(history[n], prompt) or begins(prompt, history[n]) for n in nodes)
        assert sorted(r for r in tree.read[nodes] if r != UNREAD) == [*range(answers.reads[tree.run_example[run]])]
    for node, (sequence, rank) in enumerate(np.c_[tree.nodes.owner, tree.nodes.rank]):
        later = history[node + 1 : tree.nodes.stops[sequence]]
        assert tree.descendants[node] == sum(begins(other, history[node]) for other in later)
        if rank >= tree.start[sequence]:
            assert tree.slot[node] not in in_slot
            in_slot[tree.slot[node]] = history[node]
        assert in_slot[tree.slot[node]] == history[node] and tree.slot[node] != tree.slot[PADDING]
        assert rank >= tree.start[sequence] or tree.read[node] == UNREAD


def base_sequences(tree):
    every = np.arange(len(tree.start))
    return Sequences(every, tree.clean, tree.start, np.full_like(every, FROM_EMBEDDINGS), every)


def reruns(tree, data):
    """Sequences that start anywhere in their prompts, and join at several depths."""
    like = np.array(data.draw(st.lists(st.integers(0, len(tree.start) - 1), min_size=1, max_size=30)))
    start = np.array([data.draw(st.integers(0, length - 1)) for length in tree.prompt_length[like]])
    entry = np.array([data.draw(st.integers(0, 3)) for _ in like])
    return Sequences(like, like, start, entry, np.arange(len(like)))


def assert_each_runs_once(tree, sequences, passes, budget):
    assert sorted(np.concatenate([batch.sequences.number for batch in passes])) == [*range(len(sequences.original))]
    for batch in passes:
        assert batch.tokens.total <= budget or len(batch.sequences.original) == 1
        for place, number in enumerate(batch.sequences.number):
            nodes = batch.node[batch.tokens.span(place)]
            whole = np.arange(tree.nodes.total)[tree.nodes.span(sequences.original[number])]
            assert nodes[nodes != PADDING].tolist() == whole[sequences.start[number] :].tolist()
        joined = [(token, depth) for depth, tokens in sorted(batch.joins.items()) for token in tokens]
        assert joined == [*enumerate(batch.sequences.entry[batch.tokens.owner])]


@seeded
@given(trees(Forks.LEAVES), BUDGETS, st.booleans(), st.data())
def test_rows_hold_each_sequence_once(planned, budget, padding, data):
    tree = planned[0]
    sequences = reruns(tree, data)
    sequences = replace(sequences, start=0 * sequences.start)
    passes = [*row_batches(tree, sequences, budget, padding=padding)]
    assert_each_runs_once(tree, sequences, passes, budget)
    for batch in passes:
        is_padding = (batch.node == PADDING).reshape(batch.shape)
        assert (np.sort(is_padding, axis=1) == is_padding).all() and (padding or not is_padding.any())


def assert_sees_its_ancestors(batch, history, stored, *, is_base):
    """`stored` has the history in each slot that is filled by now."""
    rows = attention_rows(batch, fills_cache=is_base)
    assert len({*zip(rows.row, rows.column, strict=True)}) == batch.tokens.total
    for token, (row, column) in enumerate(zip(rows.row, rows.column, strict=True)):
        is_ancestor = (rows.key_token[row] <= token) & (token <= rows.key_last[row])
        keys = np.flatnonzero(is_ancestor | (rows.key_cached_at[row] < rows.query_start[row, column]))
        own = history[batch.node[token]]
        assert sorted(stored[slot] for slot in rows.key_slot[row, keys]) == [own[: n + 1] for n in range(len(own))]
        assert [len(stored[slot]) - 1 for slot in rows.key_slot[row, keys]] == rows.key_position[row, keys].tolist()
        assert rows.key_token[row, rows.cached + column] == token
        if not is_base:  # a cell's patch must not reach another cell
            in_pass = rows.key_token[row, keys[keys >= rows.cached]]
            assert (batch.tokens.owner[in_pass] == batch.tokens.owner[token]).all()
            assert len(keys) - len(in_pass) == batch.sequences.start[batch.tokens.owner[token]]


def assert_pieces_hold_what_is_seen(batch, window, scores, *, is_base):
    """However many sequences have joined, causal rows and blocks give each token the keys that its mask would."""
    rows = attention_rows(batch, fills_cache=is_base)
    for tokens in {*batch.tokens.stops[[0, len(batch.tokens.stops) // 2, -1]].tolist()}:
        placed, causal = rows.by_position(tokens), rows.causal_columns(tokens)
        blocks = [*rows.blocks(tokens, 0, window, scores)]
        block_of = [block for block in blocks for _ in range(block.queries.start, block.queries.stop)]
        assert placed.query_token.ravel()[placed.place].tolist() == [*range(tokens)]
        for token, (row, column) in enumerate(np.c_[rows.row, rows.column][:tokens]):
            is_ancestor = (rows.key_token[row] <= token) & (token <= rows.key_last[row])
            keys = np.flatnonzero(is_ancestor | (rows.key_cached_at[row] < rows.query_start[row, column]))
            if column < causal:
                own_row, position = divmod(placed.place[token], placed.key_slot.shape[1])
                assert placed.key_slot[own_row, : position + 1].tolist() == rows.key_slot[row, keys].tolist()
            near = keys[rows.key_position[row, keys] > rows.key_position[row, rows.cached + column] - window]
            assert block_of[column].keys.start <= near.min() and near.max() < block_of[column].keys.stop


@seeded
@given(trees(Forks.TREE), BUDGETS, st.sampled_from([1, 4, 100]), st.sampled_from([1, 300]), st.data())
def test_the_pieces_of_long_rows_hold_what_each_token_sees(planned, budget, window, scores, data):
    tree = planned[0]
    for batch in stream_batches(tree, base_sequences(tree), budget):
        assert_pieces_hold_what_is_seen(batch, window, scores, is_base=True)
    for batch in stream_batches(tree, reruns(tree, data), budget):
        assert_pieces_hold_what_is_seen(batch, window, scores, is_base=False)


def one_long_prompt(starts):
    answers = Answers.of([answer_tree(((1,),), (), Forks.TREE)])
    tree = grow_tree([(1,) * 20_000], np.array([0]), np.array([20_000]), answers, share=True)
    zeros = np.zeros(len(starts), dtype=int)
    return tree, Sequences(zeros, zeros, np.array(starts), zeros, np.arange(len(starts)))


def test_cells_at_the_end_of_a_long_prompt_share_its_keys():
    (batch,) = stream_batches(*one_long_prompt([19_999] * 200), 1024)
    assert attention_rows(batch, fills_cache=False).key_slot.shape == (1, 19_999 + 200)


def test_a_long_sequence_begins_a_row():
    (batch,) = stream_batches(*one_long_prompt([19_999, 19_000]), 10**6)
    assert attention_rows(batch, fills_cache=False).causal_columns(batch.tokens.total) == 1000


@seeded
@given(trees(Forks.TREE), BUDGETS, st.data())
def test_each_token_of_a_stream_sees_exactly_its_ancestors(planned, budget, data):
    tree, stored = planned[0], {}
    history = node_histories(tree)
    for batch in stream_batches(tree, base_sequences(tree), budget):
        stored |= {tree.slot[node]: history[node] for node in batch.node}
        assert_sees_its_ancestors(batch, history, stored, is_base=True)
    passes = [*stream_batches(tree, sequences := reruns(tree, data), budget)]
    assert_each_runs_once(tree, sequences, passes, budget)
    for batch in passes:
        assert_sees_its_ancestors(batch, history, stored, is_base=False)
