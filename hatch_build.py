"""Compiles the wait-counter backend. Without a C compiler the package still installs."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "otel_torch/_native/wait_counters.c"
LIBRARY = "otel_torch/_native/libotel_torch.so"


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = Path(self.root, LIBRARY)
        library.unlink(missing_ok=True)
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *flags, SOURCE, "-o", LIBRARY], cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("OTEL_TORCH_REQUIRE_NATIVE"):
                raise RuntimeError(f"OTEL_TORCH_REQUIRE_NATIVE is set and {SOURCE} did not compile") from error
            self.app.display_warning(f"otel_torch: {SOURCE} did not compile ({error}); wait counters will be off")
            return
        build_data["artifacts"].append(f"/{LIBRARY}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
