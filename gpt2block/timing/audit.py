"""Checks what timed calls wrote."""

import copy
from collections.abc import Iterator

from torch import Tensor

from gpt2block.timing.calls import CallBatch, inputs_of
from gpt2block.timing.timers import HostTimer
from gpt2block.verify import tolerance
from gpt2block.verify.runner import REUSED_OUTPUT, Finding, inspect
from gpt2block.verify.trials import Trial

# This only tells the answer to a drawn input from that to another, and no unlucky draw may fail a right kernel.
# Accuracy is judged by `fault_in_rerun`, on a trial's own input and at its tolerance.
DRAWN = tolerance.Tolerance(rms=32, element=None)


def fault_in_last_run(batch: CallBatch, trial: Trial) -> Finding | None:
    """Of the audited calls, each on the input that it was drawn. The batch was made from `trial`."""
    return next((finding for finding in last_run(batch, trial) if finding.fault), None)


def last_run(batch: CallBatch, trial: Trial) -> Iterator[Finding]:
    if len({value.data_ptr() for value, *_ in batch.outputs.values()}) < len(batch.outputs):
        yield Finding(batch.steps, None, REUSED_OUTPUT)
    cached = trial.cached_for(batch.steps)
    for index, outputs in batch.outputs.items():
        if cached and (cache := batch.caches[index]):
            yield Finding(batch.steps, None, cached.stray_write(cache))
        yield inspect((outputs[0], outputs[1]), drawn(trial, batch.steps, batch.windows[index]), batch.steps, None)


def drawn(trial: Trial, steps: tuple[str, ...], inputs: tuple[Tensor, ...]) -> Trial:
    """The trial with these rows as the inputs of `steps`."""
    value, residual = (rows.unflatten(0, trial.x.shape[:2]) for rows in (inputs[0], inputs[-1]))
    expected = trial.answers(steps, value, residual)
    other = copy.copy(trial)  # `replace` would work out the trial's own answers again
    other.name = "drawn input"
    other.allowed = DRAWN
    other.change = lambda _: expected
    return other


def fault_in_rerun(batch: CallBatch, timer: HostTimer, trial: Trial, index: int) -> Finding | None:
    """Of one call, in a run in which it gets the trial's own input."""
    batch.renew()
    batch.place(index, inputs_of(trial, batch.steps))
    batch.reset(trial)
    timer.wait()
    timer.run()
    timer.wait()
    outputs = batch.outputs[index]
    finding = inspect((outputs[0], outputs[1]), trial, batch.steps, batch.caches[index])
    return finding if finding.fault else None


def keeps_stream_order(batch: CallBatch, trial: Trial) -> bool:
    def is_right(index: int, outputs: tuple[Tensor, ...]) -> bool:
        return not inspect((outputs[0], outputs[1]), trial, batch.steps, None).fault

    return batch.keeps_stream_order(inputs_of(trial, batch.steps), is_right)
