"""Whether the work in a checkpoint is what this model and these corruptions would give."""

import numpy as np

from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.ledger import BASELINES
from patchkit.jobs.loop import Loop, mean_of_draws
from patchkit.runtime.chunk import run_chunk
from patchkit.runtime.chunking import chunks
from patchkit.runtime.device import download
from patchkit.runtime.scoring import Scorer

_COMPARED = "clean_logprob", "corrupted_logprob"


def check_saved_work(checkpoint: Checkpoint, loop: Loop) -> None:
    """Corrupt every finished example again, and rerun the longest and the shortest; under hooks, all."""
    job, ledger, reference = loop.job, loop.ledger, loop.engine.reference
    rows = sorted(np.flatnonzero(ledger.done.any(1)).tolist(), key=lambda row: loop.cases[row].length)
    rerun = rows if reference.foreign else sorted({*rows[:1], *rows[-1:]})
    for row in rows if job.corrupter.has_users_parts else ():
        case = job.corrupted(loop.cases[row])
        for label, saved, now in zip(
            job.request.corruptions, ledger.signatures[:, row], job.signatures(case), strict=True
        ):
            if now and not np.isclose(now, saved, rtol=1e-6, atol=0):
                raise checkpoint.refusal([f"what the corruption {label} does to {case.example.name}"])
    saved_rows, needs = iter(rerun), loop.method.needs(reference, loop.cells[:1])
    for group in chunks(reference, (job.corrupted(loop.cases[row]) for row in rerun), needs, len(rerun)):
        chunk = run_chunk(reference, group, needs)
        scorer = Scorer(chunk, {}, references=loop.method.reference(chunk))
        measured = scorer.baselines()
        found = mean_of_draws(chunk, np.array([measured[name] for name in _COMPARED])[..., None])[..., 0]
        (spread,) = download([scorer.reader.base(np.arange(1)).logits.nan_to_num(neginf=0).std()])
        for number, case in enumerate(group):
            saved = ledger.baselines[:, [BASELINES.index(name) for name in _COMPARED], next(saved_rows)]
            allowed = 10 * reference.arithmetic.tolerance * spread * max(map(len, case.answers))
            if not np.allclose(found[..., number], saved, rtol=0, atol=allowed):
                raise checkpoint.refusal([f"the model's output on {case.example.name} (its config or hooks)"])
