"""The resource of our own pipeline. It is made at each export, because job and rank can become known late."""

import os
import socket

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.version import __version__ as sdk_version

from otel_torch import _names as names
from otel_torch import _process
from otel_torch._signals.hub import Hub
from otel_torch._text import clean, clean_attributes


class ResourceSource:
    def __init__(self, hub: Hub, torch_version: str) -> None:
        self._hub = hub
        # Not Resource.create(): it starts a thread pool, which fails at exit and is slow after a fork.
        self._given = {clean(key): value for key, value in OTELResourceDetector().detect().attributes.items()}
        if hub.config.service_name:
            self._given["service.name"] = hub.config.service_name
        self._defaults = {
            "service.name": _process.program(),
            "service.instance.id": hub.instance,
            "host.name": socket.gethostname(),
            "process.pid": os.getpid(),
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
            "telemetry.sdk.version": sdk_version,
            names.TORCH_VERSION: torch_version,
        }

    def __call__(self) -> Resource:
        identity = self._hub.identity
        attributes = {**self._defaults, names.PROCESS_ROLE: identity.role, **identity.attributes(), **self._given}
        return Resource(clean_attributes(attributes))
