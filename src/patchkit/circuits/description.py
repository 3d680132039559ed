"""What a result of `faithfulness` keeps of its circuits."""

from collections.abc import Mapping, Sequence

from patchkit.circuits.circuit import Circuit, digests
from patchkit.display import listed
from patchkit.facts import CircuitFacts
from patchkit.sites import SITES
from patchkit.tasks.encoding import Encoded


def circuit_records(circuits: Mapping[str, Circuit], examples: Sequence[Encoded]) -> dict[str, CircuitFacts]:
    """The entry `info["circuits"]`."""
    seen = {chosen_on: seen_by(chosen_on, examples) for chosen_on in {own.chosen_on for own in circuits.values()}}
    return {
        str(label): CircuitFacts(
            members=len(circuit), size=size_in_words(circuit), selection=circuit.selection, seen=seen[circuit.chosen_on]
        )
        for label, circuit in circuits.items()
    }


def size_in_words(circuit: Circuit) -> str:
    """For a paper, such as "26 attention heads at set positions"."""
    count = len(circuit)
    kinds = [SITES[site].component for site in circuit.sites] or ["edge"]
    words = f"{count:,} {listed([kind if count == 1 else f'{kind}s' for kind in kinds])}"
    if any(patch.at != "all" for patch in circuit.patches):
        words += " at a set position" if count == 1 else " at set positions"
    return f"all but {words}" if circuit.inverted else words


def seen_by(chosen_on: frozenset[str], examples: Sequence[Encoded]) -> list[int]:
    """The examples whose prompt chose a circuit, or whose counterfactual did: a pair reversed is the same pair."""
    if not chosen_on:
        return []
    return [example.index for example in examples if chosen_on.intersection(digests(_texts(example)))]


def _texts(example: Encoded) -> list[str]:
    """Each side, as it would be recorded if it were the prompt."""
    return [text for text in (example.prompt, example.counterfactual_prompt) if text is not None]


def seen_examples(seen: int, count: int) -> str:
    return (
        f"{seen:,} of these {count:,} examples chose the circuit, as they stand or reversed, which flatters it. "
        "Check it on others."
    )
