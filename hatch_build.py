"""Compiles the two C libraries. Without a C compiler the package still installs."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARIES = {
    "otel_torch/_native/wait_counters.c": "otel_torch/_native/libotel_torch.so",
    "otel_torch/_native/witness.c": "otel_torch/_native/libotel_torch_witness.so",
}


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for library in LIBRARIES.values():
            Path(self.root, library).unlink(missing_ok=True)
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
        compiler = shlex.split(os.environ.get("CC") or "cc")
        for source, library in LIBRARIES.items():
            try:
                subprocess.run([*compiler, *flags, source, "-o", library], cwd=self.root, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                if os.environ.get("OTEL_TORCH_REQUIRE_NATIVE"):
                    raise RuntimeError(f"OTEL_TORCH_REQUIRE_NATIVE is set and {source} did not compile") from error
                self.app.display_warning(
                    f"otel_torch: {source} did not compile ({error}); wait counters will be off, and a call that keeps "
                    "the GIL will have no line"
                )
                return
            build_data["artifacts"].append(f"/{library}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
