"""When the job last moved, in what way, and on which thread. Times are `time.monotonic()`."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

from otel_torch._base import threads
from otel_torch._base.thread_ids import ident
from otel_torch._base.unmocked import time
from otel_torch._native.routine import Routine

Kind = Literal[
    "start",
    "step",
    "heartbeat",
    "batch",
    "collective",
    "group",
    "lease",
    "wait",
    "forward",
    "resumed",
    "exit",
    "replay",
    "device",
]


class Mark(NamedTuple):
    time: float
    kind: Kind
    thread: int | None


class Progress:
    """Probes report here, and only these methods write. Each write is one assignment, so readers need no lock."""

    def __init__(self, changed: Callable[[], object], routine: Routine) -> None:
        """`changed` is called when progress begins or ceases to be expected."""
        self._changed = changed
        self.training_thread = threading.main_thread().ident
        self.training_task: int | None = None  # The kernel's id for it. Python soon gives its own to another thread.
        self.handler: threading.Thread | None = None  # Before any step: one that works while the main thread waits.
        self._noted = Mark(time.monotonic(), "start", None)
        self._routine = routine
        self.expected = False  # Whether there has been a step or a heartbeat, and training is not over.
        self.begun = False  # The same for a batch or a call of the model, as in inference.
        self.is_over = False  # Whether the job has ever destroyed its groups.
        self.in_step_with_all = 0.0  # When a collective among all ranks last finished.

    @property
    def last_step(self) -> float:
        """0 before the first. C notes most of them."""
        return self._routine.last_step  # type: ignore[no-any-return]

    @property
    def last(self) -> Mark:
        noted, stepped = self._noted, self.last_step
        return Mark(stepped, "step", self.training_thread) if stepped > noted.time else noted

    @property
    def last_batch(self) -> float:
        """0 unless the job's latest move was that its main thread got one."""
        moment, kind, thread = self._noted
        return moment if kind == "batch" and thread == self.training_thread and self.handler is None else 0.0

    @property
    def working_thread(self) -> int | None:
        return handler.ident if (handler := self.handler) else self.training_thread

    def follow(self, handler: threading.Thread | None) -> None:
        """The start of a request is progress, and so is its end."""
        if handler is not self.handler:
            self.note("forward", handler.ident if handler else None)
            self.handler = handler

    def quiet(self) -> float:
        return time.monotonic() - max(self._noted.time, self.last_step)

    def trains_on(self, thread: int | None) -> bool:
        """False for a thread of the job's that works beside the one that trains, as to exchange statistics.

        Python does not list autograd's threads, which do the training thread's work.
        """
        if thread in (None, self.training_thread) or not self.expected:
            return True
        return all(each.ident != thread for each in threads.of_python())

    def note(self, kind: Kind, thread: int | None) -> None:
        """`thread` is the job's thread that moved, or None if that is not known."""
        self._noted = Mark(time.monotonic(), kind, thread)

    def stepped(self, in_backward: bool = False) -> None:
        """On a GPU, an optimizer in a gradient hook runs on autograd's thread, for the one that called `backward`."""
        if not in_backward or any(each.ident == ident() for each in threads.of_python()):
            self.training_thread, self.training_task = ident(), threading.get_native_id()
        self._routine.last_step = time.monotonic()
        if not self.expected:
            self._expect(True)

    def heartbeat(self) -> None:
        self.note("heartbeat", ident())
        if not self.expected:
            self._expect(True)

    def collective_finished(self, thread: int | None, among_all: bool) -> None:
        if not self.trains_on(thread):
            return
        self.note("collective", thread)
        if among_all:
            self.in_step_with_all = self.last.time

    def training_over(self) -> None:
        """The rest may take as long as it likes."""
        self.begun, self.is_over = False, True
        self._expect(False)

    def _expect(self, expected: bool) -> None:
        self.expected = expected
        self._changed()
