"""Compiles the two C libraries. Without a C compiler the package still installs."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "otel_torch/_native"
LIBRARIES = {
    "libotel_torch.so": ("wait_counters.c",),
    "libotel_torch_process.so": (
        "census.c",
        "descriptors.c",
        "interpreter.c",
        "lines.c",
        "notes.c",
        "gil_monitor.c",
        "routine.c",
        "scheduler.c",
        "store.c",
        "work.c",
    ),
}


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for library in LIBRARIES:
            Path(self.root, FOLDER, library).unlink(missing_ok=True)
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
        compiler = shlex.split(os.environ.get("CC") or "cc")
        for library, sources in LIBRARIES.items():
            try:
                subprocess.run([*compiler, *flags, *sources, "-o", library], cwd=Path(self.root, FOLDER), check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                if os.environ.get("OTEL_TORCH_REQUIRE_NATIVE"):
                    raise RuntimeError(f"OTEL_TORCH_REQUIRE_NATIVE is set and {library} did not compile") from error
                self.app.display_warning(
                    f"otel_torch: {library} did not compile ({error}); wait counters will be off, a call that keeps "
                    "the GIL will have no line, on Python 3.11 nor will a hang or a slow step, and a job that stands "
                    "still will not be ended"
                )
                return
            build_data["artifacts"].append(f"/{FOLDER}/{library}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
