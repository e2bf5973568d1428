"""One LightGBM booster for each fold, boosted concurrently and stopped early on their mean held-out loss."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.models.trees.lightgbm_runtime import get_thread_count, lightgbm

FoldIndices = Sequence[tuple[np.ndarray, np.ndarray]]
"""For each fold, the indices of the rows to fit on and of the held-out rows."""

_ROUNDS_PER_TASK = 4


@dataclass
class FoldFit:
    boosters: list[lightgbm.Booster]
    held_out_logits: np.ndarray
    """The logits of the held-out rows, concatenated in fold order."""


class _RoundResult(NamedTuple):
    held_out_loss: float
    tree_count: int
    """A round that finds no split adds no tree."""


@dataclass
class Learner:
    """One set of LightGBM `parameters`. `table` is binned once for them, and reused for every output."""

    table: np.ndarray
    parameters: dict[str, Any]
    early_stopping_rounds: int

    @cached_property
    def _dataset(self) -> lightgbm.Dataset:
        # `extra_trees` never draws a column's highest threshold unless a NaN bin follows it, so a two-valued
        # column without NaN is never split. One all-NaN row, which is in no fold, gives every column that bin.
        rows = np.vstack([self.table, np.full_like(self.table[:1], np.nan)])
        parameters = self.parameters | {"num_threads": get_thread_count()}
        return lightgbm.Dataset(rows, np.zeros(len(rows)), params=parameters).construct()

    def fit(self, targets: np.ndarray, folds: FoldIndices, max_round_count: int) -> FoldFit:
        """Fit one booster per fold. All stop at the round with the lowest mean held-out loss."""
        self._dataset.set_label(np.pad(np.nan_to_num(targets), (0, 1)))
        # A thread for each fold scales better than OpenMP within these small trees, so OpenMP gets only the rest.
        worker_count = min(thread_count := get_thread_count(), len(folds))
        parameters = self.parameters | {"num_threads": thread_count // worker_count}
        boosters = [self._create_booster(parameters, *fold) for fold in folds]
        best_index, best_loss, best_results = 0, np.inf, None
        with closing(_iter_rounds(boosters, parameters, worker_count)) as rounds:
            for index, results in enumerate(islice(rounds, max_round_count)):
                if (loss := sum(result.held_out_loss for result in results)) < best_loss or not best_results:
                    best_index, best_loss, best_results = index, loss, results
                elif index - best_index >= self.early_stopping_rounds:
                    break
        assert best_results
        boosters = [
            lightgbm.Booster(model_str=booster.model_to_string(num_iteration=result.tree_count))
            for booster, result in zip(boosters, best_results, strict=True)
        ]
        logits = [
            booster.predict(self.table[held_out], raw_score=True, num_threads=thread_count)
            for booster, (_, held_out) in zip(boosters, folds, strict=True)
        ]
        return FoldFit(boosters, np.concatenate(logits))

    def _create_booster(self, parameters: dict[str, Any], fitted: np.ndarray, held_out: np.ndarray) -> lightgbm.Booster:
        booster = lightgbm.Booster(parameters, self._dataset.subset(fitted.tolist()))
        return booster.add_valid(self._dataset.subset(held_out.tolist()), "held_out")


def _iter_rounds(
    boosters: list[lightgbm.Booster], parameters: dict[str, Any], worker_count: int
) -> Generator[tuple[_RoundResult, ...]]:
    """Yield each round's result for every booster. The boosters run up to two tasks ahead of the caller."""

    def silence_thread() -> None:
        """LightGBM's log level is thread-local, and only a call that takes `parameters` sets it."""
        lightgbm.Dataset(np.zeros((1, 1)), params=parameters).construct()

    with ThreadPoolExecutor(worker_count, initializer=silence_thread) as pool:
        futures = [pool.submit(_run_rounds, booster) for booster in boosters]
        try:
            while True:
                results = []
                for index, booster in enumerate(boosters):
                    results.append(futures[index].result())
                    futures[index] = pool.submit(_run_rounds, booster)
                yield from zip(*results, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)


def _run_rounds(booster: lightgbm.Booster) -> list[_RoundResult]:
    results = []
    for _ in range(_ROUNDS_PER_TASK):
        booster.update()
        results.append(_RoundResult(booster.eval_valid()[0][2], booster.current_iteration()))
    return results
