"""Keeps a block's plan in step with its parameters: for plain calls on any stream, and for the user's CUDA graphs.

A plan is a block's spans with the packed weights that they read. An event behind the packing holds back each other
stream's first call.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch

from gpt2block.core.errors import UsageError
from gpt2block.core.planner import Plan
from gpt2block.native import torch_private

STALE = -1  # no tensor's version
OUTDATED_GRAPHS = (
    "A CUDA graph has captured this gpt2block block, and its parameters have since been replaced or converted. "
    "If the graph is still in use, capture it again."
)
DROPPED = "This needs the block's original weights, which keep_weights=False has freed. Load the model again."

with torch.inference_mode(False):
    UNCHANGING = torch.empty(0, device="cpu")  # stands in for a parameter that counts no writes


class PlanKeeper:
    """A graph holds the addresses of a plan's packed weights. So that plan is kept, and repacked in place."""

    def __init__(self, make_plan: Callable[[], Plan]) -> None:
        self._make_plan = make_plan
        self.captured: Plan | None = None  # the last that a graph has captured
        self.is_final = False  # the parameters have been freed, so there can be no other plan
        self._graphs_are_right = True
        self._copied: Plan | None = None  # a user's packed weights may hold addresses, which then lie in this
        self.refresh()

    def refresh(self) -> None:
        if self.is_final:
            raise UsageError(DROPPED)
        self._version = STALE
        try:
            fresh = plan = self._make_plan()
        except Exception:
            self.outdate_graphs()
            raise
        self._index = plan.device.index if plan.device.type == "cuda" else None
        self._made_in_capture = is_capturing(plan.device)
        if self.captured and not self._made_in_capture:
            plan = self._follow(self.captured, fresh)
        self.plan = plan
        self._streams: set[int] = set()  # those that wait for the packing
        self._packing: torch.cuda.Event | None = None
        if self._index is not None and plan.packed.tensors and not self._made_in_capture:
            self._packing = torch.cuda.current_stream(plan.device).record_event()
        # One weight stands for all, since reading each one's version would cost a microsecond a call. It is the
        # parameter itself, as a view that is made inside an operator does not share its version.
        weight = attrgetter(plan.spec.family.parameters["qkv"][0])(fresh.weights.source)
        self._watched = UNCHANGING if weight.is_inference() else weight
        self._version = torch_private.version(self._watched)

    def prepare_call(self) -> bool:
        """Makes `plan` ready for a call on the current stream. False if its card is not the current one."""
        if torch_private.version(self._watched) != self._version:
            self.refresh()
        if (index := self._index) is None:
            return True
        if index != torch_private.current_device():
            return False
        stream = torch_private.current_stream(index)
        if stream and self.captured is not self.plan and torch_private.is_capturing():  # the default one never is
            self.note_capture()
        elif stream not in self._streams:
            self._admit(stream)
        return True

    def note_capture(self) -> None:
        if self._made_in_capture:
            self._version = STALE  # only that graph's replays fill its packed weights, so it serves this call alone
        else:
            self.captured = self.plan
            self._graphs_are_right = True

    @contextmanager
    def capturing_for_this_plan(self) -> Iterator[None]:
        """For a graph whose owner keeps the plan, and drops the graph when the block has another."""
        before = self.captured, self._graphs_are_right
        try:
            yield
        finally:
            self.captured, self._graphs_are_right = before

    def take_graphs_of(self, other: "PlanKeeper") -> None:
        if other.captured:
            self.captured, other.captured = other.captured, None
            self.refresh()

    def outdate_graphs(self, warn: bool = True) -> None:
        """They then give NaN, in place of an answer for weights that the block no longer has."""
        if self.captured and self._graphs_are_right:
            self._graphs_are_right = False
            self.captured.packed.fill_nan()
            if warn:
                warnings.warn(OUTDATED_GRAPHS, stacklevel=2)

    def _admit(self, stream: int) -> None:
        if torch_private.is_capturing():  # a capture cannot wait for what lies outside it, and starts on an idle card
            return
        if self._made_in_capture:
            self.refresh()
        if self._packing:
            current = torch.cuda.current_stream()
            current.wait_event(self._packing)
            for tensor in self.plan.packed.tensors:
                if tensor.is_cuda:
                    tensor.record_stream(current)  # or its memory could be reused while this stream reads it
        self._streams.add(stream)

    def _follow(self, captured: Plan, fresh: Plan) -> Plan:
        """The plan to run from now on."""
        if not can_stand_for(captured, fresh):
            self.outdate_graphs()
            return fresh
        captured.packed.overwrite_with(fresh.packed)
        self._copied = fresh if any(span.from_file for span in fresh.spans) else None
        self._graphs_are_right = True
        return captured


def can_stand_for(old: Plan, new: Plan) -> bool:
    """Whether `old` computes what `new` does, once it has the contents of its packed weights."""
    if (old.owners, old.spec, old.device) != (new.owners, new.spec, new.device) or not old.packed.matches(new.packed):
        return False
    pairs = zip(old.weights.parameters, new.weights.parameters, strict=True)
    in_place = all((a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()) for a, b in pairs)
    return in_place or not any(span.reads_parameters for span in old.spans)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch_private.is_capturing()
