"""Which examples a sweep keeps, by what the model says to them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.jobs.job import Job
from patchkit.jobs.stage import progress
from patchkit.methods.accuracy import beaten_answers, read_clean_runs, wrong_answers
from patchkit.runtime.cases import Case
from patchkit.runtime.engine import Engine
from patchkit.tasks.task import DrawnTask

_TRIED_FOR_IDS = 6


@dataclass(frozen=True)
class Selection:
    dropped: dict[int, str]  # by index in the task, each with its reason
    accuracy: float | None = None  # of the task's filter, if it has one

    def saved(self) -> dict[str, Any]:
        return {"dropped": sorted(self.dropped.items()), "accuracy": self.accuracy}

    @staticmethod
    def loaded(saved: dict[str, Any]) -> "Selection":
        return Selection(dict(saved["dropped"]), saved["accuracy"])

    def kept(self, job: Job) -> list[Case]:
        return [case for case in job.cases if case.example.index not in self.dropped]


def select(job: Job, engine: Engine) -> Selection:
    ranks = job.ranks
    ranks.together(lambda: _check_answers_are_text(job, engine))
    if not (rule := job.request.task.only_correct):
        return Selection(job.dropped)
    examples = [case.example for case in job.cases]
    share, over_foil = ranks.share(examples), rule == "over_foil"
    with progress(job, "Filtering", len(share)) as advance:
        found = ranks.together(
            lambda: (beaten_answers if over_foil else wrong_answers)(engine, job.encoder, share, advance)
        )
    wrong = {index: said for own in found for index, said in own.items()}
    if len(wrong) == len(examples):
        first = examples[0]
        raise PatchkitError(
            f"No example is left: the model's accuracy is 0% on {len(examples)}. {first.name} expects "
            f"{job.encoder.decode(first.answers[0])!r}, but the model {'prefers' if over_foil else 'continues with'} "
            f"{wrong[first.index]!r}. Use a stronger model or an easier task, or keep all examples with "
            "only_correct=False"
            + ("." if over_foil or not first.foils else ', or those whose answer beats the foil with "over_foil".')
        )
    reason = "foil beats answer" if over_foil else "wrong answer"
    return Selection(job.dropped | dict.fromkeys(wrong, reason), 1 - len(wrong) / len(examples))


def _check_answers_are_text(job: Job, engine: Engine) -> None:
    """Published files often hold token ids in their answer columns, which would be scored as digits."""
    if isinstance(job.request.task, DrawnTask):
        return
    cases = []
    for case in job.cases[:_TRIED_FOR_IDS]:
        answer = case.example.example.answer
        text = str(answer).strip() if isinstance(answer, str | int | np.integer) else ""
        if not (text.isdecimal() and int(text) < engine.sites.vocabulary and int(text) != case.answers[0][0]):
            return
        cases.append(Case(case.example, ((int(text),),), case.answers))
    as_id, as_text = np.concatenate(read_clean_runs(engine, cases, lambda scores: scores.logprobs)).T
    # Far likelier than chance, and than the digits.
    if np.median(as_id) > max(np.log(100 / engine.sites.vocabulary), np.median(as_text) + np.log(100)):
        example, ((token,),) = cases[0].example, cases[0].answers
        raise PatchkitError(
            f"{example.name}: the answer {token} looks like a token id, since the model expects that token, "
            f"{job.encoder.decode([token])!r}, and not these digits. Batch token_ids=True to Task.from_pairs, or write "
            f"Tokens([{token}])."
        )
