"""The small job that `otel-torch doctor` runs in a fresh interpreter. It writes what it found to argv[1] as JSON."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import otel_torch


def _trial(found: dict[str, Any]) -> None:
    found["pth"] = "otel_torch._boot" in sys.modules
    otel_torch.instrument()
    import torch

    found["torch"] = str(torch.__version__)
    from otel_torch import _runtime

    if _runtime.current is None:
        return
    try:
        # A probe can attach and still fail on its first event.
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(torch.ones(2, 2)):
            torch.compile(model, backend="eager")(batch).sum().backward()
            optimizer.step()
        otel_torch.flush()
    finally:
        found["probes"] = _runtime.current.status()


if __name__ == "__main__":
    results: dict[str, Any] = {}
    try:
        _trial(results)
    except Exception as error:
        results["error"] = f"{type(error).__name__}: {error}"
    Path(sys.argv[1]).write_text(json.dumps(results))
