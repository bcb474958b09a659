"""Follows the job's process groups: learns the rank, agrees on the job's id, and tells the other probes."""

import os
import time
import uuid
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from otel_torch import _identity
from otel_torch._guard import Guard
from otel_torch._signals.activity import Group
from otel_torch._signals.hub import Hub, Probe
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.timeline import Leaf
from otel_torch._torch import frames, groups
from otel_torch._torch.store import Store


class ProcessGroupProbe(Probe):
    name = "process_groups"
    cost = "collectives and other ranks are not seen"

    def __init__(self, hub: Hub, forked: bool) -> None:
        super().__init__(hub)
        self._forked = forked
        self._set_ups: Mailbox[Leaf] = Mailbox(hub.metrics, "group_queue_full", 1024)
        self._rendezvous: int | None = None

    def attach(self) -> None:
        if groups.available():
            groups.attach(self.patches, self.guard, self)
            # A forked child sees its parent's groups, and is not their rank.
            if not self._forked:
                groups.adopt_existing(self)

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        return list(self._set_ups.take())

    def rendezvous_began(self, rank: int | None, world_size: int | None, address: tuple[str, int] | None) -> None:
        self._rendezvous = time.time_ns()
        if rank is not None and world_size is not None:
            self._become(rank, world_size)
        self.hub.activity.rendezvous = True
        self.hub.activity.store_address = address

    def joining(self, rank: int, world_size: int, store: Any) -> None:
        hub = self.hub
        self._become(rank, world_size)
        hub.activity.rendezvous = True
        if world_size == 1:
            hub.identity = replace(hub.identity, run=hub.identity.run or uuid.uuid4().hex[:16])
        elif store is not None and (hub.identity.run is None or hub.on_store):
            advice = "set OTEL_TORCH_JOB_ID, or use a TCPStore"
            with Guard("cloning the job's store", "ranks cannot compare notes in a stall", advice):
                clone = Store.clone(store, from_rendezvous=self._rendezvous is not None)
                if hub.identity.run is None:
                    hub.identity = replace(hub.identity, run=clone.swap("run", "", uuid.uuid4().hex[:16]))
                for listener in hub.on_store:
                    listener(clone)

    def set_up(self, default: bool, start: int) -> None:
        start, self._rendezvous = self._rendezvous or start, None
        self.hub.activity.rendezvous = False
        name = "init_process_group" if default else "new_group"
        self._set_ups.put(Leaf(start, time.time_ns(), name, partial(frames.attributes, frames.callers_line())))

    def created(self, group: Group, process_group: Any) -> None:
        for listener in self.hub.on_group:
            listener(group, process_group)
        self.hub.activity.groups[group.name] = group
        self.hub.activity.progress = time.monotonic()

    def destroyed(self, name: str | None) -> None:
        """`name` is None when every group is destroyed."""
        known = self.hub.activity.groups
        for group in [group for group in known.values() if name in (None, group.name)]:
            for listener in self.hub.on_group_destroyed:
                listener(group)
            del known[group.name]
        if name is None:
            self.hub.activity.trained = False  # Training is over, and the rest may take as long as it likes.
            for store_listener in self.hub.on_store:
                store_listener(None)

    def _become(self, rank: int, world_size: int) -> None:
        self.hub.identity = _identity.as_rank(self.hub.identity, rank, world_size, os.environ)
        self.hub.wake()
