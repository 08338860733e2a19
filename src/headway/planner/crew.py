"""Hands the planner's jobs to the workers, gathers their trials, and tells of progress."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from headway.planner.trials import Judge, Trial
from headway.planner.workers import Job, Workers

Tag = TypeVar("Tag")


class Progress(NamedTuple):
    """A stage with no total is a remark."""

    stage: str
    done: int = 0
    total: int = 0


Listener = Callable[[Progress], None]


class Crew:
    def __init__(self, judge: Judge, workers: Workers[Judge], listener: Listener) -> None:
        self.judge = judge
        self._workers, self._listener = workers, listener

    def run(
        self, stage: str, total: int, jobs: Iterable[tuple[Tag, Job] | None]
    ) -> Iterator[tuple[Tag, Any]]:
        """A job's function takes a `Judge` first. `None` is one that proved needless."""
        done = 0

        def count() -> None:
            nonlocal done
            done += 1
            self._listener(Progress(stage, done, total))

        def informed() -> Iterator[tuple[Tag, Job]]:
            for job in jobs:
                if job is None:
                    count()
                else:
                    yield job[0], (_sharing_trials, (list(self.judge.trials.values()), *job[1]))

        if total:
            self._listener(Progress(stage, 0, total))
        for tag, (result, trials) in self._workers.run(informed()):
            self.judge.trials |= {trial.case: trial for trial in trials}
            count()
            yield tag, result


def _sharing_trials(
    judge: Judge, known: list[Trial], work: Callable[..., Any], given: tuple[Any, ...]
) -> tuple[Any, list[Trial]]:
    judge.trials = {trial.case: trial for trial in known}
    result = work(judge, *given)
    return result, list(judge.trials.values())[len(known) :]
