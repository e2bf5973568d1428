"""What every training loop does after a step: save a checkpoint, and stop on a signal or a non-finite loss."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from vitimm_core.errors import TrainingInterrupted, UserError
from vitimm_core.training.checkpoint import Checkpoint, TrainerState
from vitimm_core.training.trainer import Trainer


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, so that the loop can save first. A second SIGINT raises."""
    received: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
        yield received


def finish_step(
    checkpoint: Checkpoint, state: TrainerState, signals: list[int], force_save: bool = False, is_final: bool = False
) -> None:
    """Save `checkpoint` if it is due. If any rank has `signals`, save it and raise `TrainingInterrupted`.

    Every rank must call it, with the same `force_save` and `is_final`. `signals` is from `defer_signals`.
    """
    device_context = checkpoint.trainer.device_context
    flags = np.array([bool(signals), device_context.is_main_process and checkpoint.is_due])
    should_stop, is_due = device_context.all_reduce_sum(flags)
    if should_stop or is_due or force_save or is_final:
        check_nonfinite_flag(checkpoint.trainer, state.step)
        if device_context.is_main_process:
            checkpoint.save(state, is_final)
    if should_stop:
        device_context.barrier()  # the launcher ends all ranks when one exits, and rank 0 may still be saving
        raise TrainingInterrupted(state.step, signals[0] if signals else signal.SIGTERM, checkpoint.path.parents[1])


def check_nonfinite_flag(trainer: Trainer, step: int) -> None:
    if trainer.device_context.all_reduce_sum(np.array([float(trainer.found_nonfinite)]))[0]:
        raise UserError(
            f"The loss or gradient became NaN or infinite by step {step}, and those updates were skipped. "
            "Train again with a lower learning_rate, or with --set precision=fp32."
        )
