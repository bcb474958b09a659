"""The resource of our own pipeline. It is made at each export, because job and rank can become known late."""

import os

from opentelemetry.sdk.version import __version__ as sdk_version

from otel_torch._base.text import Attributes, clean, clean_attributes
from otel_torch._base.unmocked import posix
from otel_torch._schema import names
from otel_torch._settings import process
from otel_torch._signals.hub import Hub


class ResourceSource:
    def __init__(self, hub: Hub, torch_version: str) -> None:
        self._hub = hub
        self._given = _from_the_environment()
        self._made: tuple[object, Attributes] = (None, {})
        if hub.config.service_name:
            self._given[names.SERVICE_NAME] = hub.config.service_name
        self._defaults = {
            names.SERVICE_NAME: process.program(),
            names.INSTANCE_ID: hub.instance,
            names.HOST_NAME: posix.uname().nodename,
            names.PID: posix.getpid(),
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
            "telemetry.sdk.version": sdk_version,
            names.TORCH_VERSION: torch_version,
            names.EXPORT_INTERVAL: hub.config.metric_interval if hub.config.metrics.is_sent else None,
        }

    def __call__(self) -> Attributes:
        identity, (basis, made) = self._hub.identity, self._made
        if (now := (identity, self._hub.runtime.status())) != basis:
            attributes = {**self._defaults, names.PROCESS_ROLE: identity.role, **identity.attributes()}
            made = clean_attributes(attributes | self._hub.probe_attributes() | self._given)
            self._made = (now, made)
        return made


def _from_the_environment() -> Attributes:
    if not os.environ.get("OTEL_RESOURCE_ATTRIBUTES"):
        return {}
    from opentelemetry.sdk.resources import OTELResourceDetector

    # Not Resource.create(): it starts a thread pool, which fails at exit and is slow after a fork.
    return {clean(key): value for key, value in OTELResourceDetector().detect().attributes.items()}
