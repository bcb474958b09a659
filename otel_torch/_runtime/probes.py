"""The probes of one runtime, made from the table and called each under its own guard."""

import importlib
from collections.abc import Callable

from otel_torch._base.guard import Guard, debug
from otel_torch._schema import names, probes
from otel_torch._settings.config import Config
from otel_torch._signals.hub import Hub, Probe
from otel_torch._signals.roles import GroupSource, MetricSource, Reading, Roles
from otel_torch._torch.invisible import hide


class Probes(MetricSource):
    def __init__(self, config: Config) -> None:
        self._config = config
        self._guards = {spec.name: Guard(f"the {spec.name} probe", spec.cost) for spec in probes.PROBES}
        self.running: list[Probe] = []
        self._without_faults = probes.states(config.disabled_probes, {}, opted_in=config.device)

    def attach(self, hub: Hub) -> None:
        hide(Roles.ask)
        for spec in probes.PROBES:
            state = self.states()[spec.name]
            if state == probes.ON:
                self._guards[spec.name](self._attach)(hub, spec)
            else:
                debug(f"the {spec.name} probe is {state}")
        hub.roles.add(self, Guard("counting failed probes", "that metric is missing"))
        hub.roles.ask(GroupSource.adopt_groups)

    def each(self, call: Callable[[Probe], object], backwards: bool = False) -> None:
        for probe in reversed(self.running) if backwards else self.running:
            if probe.guard.ok:
                with probe.guard:
                    call(probe)

    def detach(self) -> None:
        for probe in reversed(self.running):  # Two probes may wrap the same function.
            probe.guard.ok = False
            probe.patches.undo()

    def states(self) -> dict[str, str]:
        """Each probe's state: "on", or why not."""
        faults = {name: guard.fault for name, guard in self._guards.items() if guard.fault}
        if not faults:  # It is asked before each export.
            return self._without_faults
        if self._config.redact:  # A fault's message may quote the job's values. Its type comes first.
            faults = {name: fault.partition(": ")[0] for name, fault in faults.items()}
        return probes.states(self._config.disabled_probes, faults, opted_in=self._config.device)

    def _attach(self, hub: Hub, spec: probes.ProbeSpec) -> None:
        # Imported only now, so that a name which torch has dropped stops no other probe.
        module, _, name = spec.source.rpartition(".")
        probe: Probe = getattr(importlib.import_module(f"otel_torch.{module}"), name)(hub, self._guards[spec.name])
        self.running.append(probe)
        probe.attach()
        hub.roles.add(probe, probe.guard)
        debug(f"the {spec.name} probe watches {spec.watches}")

    def readings(self) -> list[Reading]:
        failed = (name for name, guard in self._guards.items() if guard.fault)
        return [(names.PROBE_FAILED, ((names.PROBE_NAME, name),), 1) for name in failed]
