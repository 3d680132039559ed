"""Few-shot arithmetic, as in Appendix C of Zhang and Nanda."""

import operator
from random import Random

from patchkit.errors import check_choice, check_count
from patchkit.tasks.drawing import random_task
from patchkit.tasks.encoding import Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.task import OnlyCorrect, Task
from patchkit.tasks.template import fill

_OPERATORS = {"+": (operator.add, 250), "-": (operator.sub, 250), "*": (operator.mul, 23)}
_SPELLINGS = {"−": "-", "–": "-", "×": "*", "x": "*"}


def arithmetic(
    op: str = "+",
    n: int = 200,
    shots: int = 2,
    seed: int = 0,
    *,
    largest: int | None = None,
    only_correct: OnlyCorrect = True,
) -> Task:
    """Solved equations, a line each, and a last one that ends in `=`.

    The counterfactual redraws the last two operands. Spans: `left`, `operator`, `right`, and `key` for
    both operands. Meta: `operator`, `left`, `right` and `result`.

    Args:
        op: `"+"`, `"-"` or `"*"`; `"−"` and `"×"` mean the same.
        n: How many prompts to draw.
        shots: How many solved equations come first.
        seed: Chooses the prompts.
        largest: The largest operand. By default the paper's: 250, and 23 for products.
        only_correct: Drop the prompts that the model gets wrong, as the paper does.
    """
    check_choice("operator", op, [*_OPERATORS, *_SPELLINGS])
    sign = _SPELLINGS.get(op, op)
    compute, default = _OPERATORS[sign]
    top = default if largest is None else largest
    check_count("shots", shots, 0)
    check_count("largest", top, 2)

    def operands(rng: Random) -> tuple[int, int]:
        while True:
            left, right = rng.randint(1, top), rng.randint(1, top)
            if compute(left, right) >= 0:
                return left, right

    def propose(rng: Random, index: int, encoder: Encoder | None) -> Example | None:
        def size(text: str) -> int:
            return len(encoder.tokens(text)) if encoder else 0

        def sizes(left: int, right: int) -> tuple[int, int]:
            return size(f"\n{left}" if shots else str(left)), size(f" {right}")

        solved = "".join(f"{a} {sign} {b} = {compute(a, b)}\n" for a, b in (operands(rng) for _ in range(shots)))
        pair = operands(rng)
        result, counts = compute(*pair), sizes(*pair)
        redrawn = (operands(rng) for _ in range(5000))
        other = next((o for o in redrawn if compute(*o) != result and sizes(*o) == counts), None)
        if other is None:
            return None
        template = solved + "{left} {operator} {right} ="
        prompt, spans = fill(template, {"left": pair[0], "operator": sign, "right": pair[1]})
        return Example(
            prompt,
            str(result),
            counterfactual=template.format(left=other[0], operator=sign, right=other[1]),
            foil=str(compute(*other)),
            spans={**spans, "key": spans["left"] + spans["right"]},
            meta={"operator": sign, "left": pair[0], "right": pair[1], "result": result},
        )

    return random_task("arithmetic", propose, only_correct, sign=sign, n=n, shots=shots, seed=seed, largest=top)
