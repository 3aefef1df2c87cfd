"""Has make build the wheel's three binaries, with $CC, and tags the wheel for the glibc that they need."""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Binaries(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if missing := [tool for tool in ("go", "make", "cc", "objcopy", "objdump") if not shutil.which(tool)]:
            sys.exit(f"gpuring: building from source needs {', '.join(missing)}: install that, or use a wheel")
        self.built = tempfile.TemporaryDirectory()
        out = self.built.name
        subprocess.run(["make", "command", "lib-shared", f"LIB_OUT={out}", f"BIN_OUT={out}"], cwd=self.root, check=True)

        package = {f"{out}/libgpuring.so.1": "gpuring/libgpuring.so.1"}
        # The command is no Python script, since Python would change the signals that a program starts with.
        # Its library lies beside it: no other place is the same from there in all of pip's schemes.
        scripts = {f"{out}/{name}": name for name in ("gpuring", "libgpuring-preload.so")}
        symbols = subprocess.check_output(["objdump", "-T", *package, *scripts], text=True)
        minors = [int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", symbols)]
        system = f"manylinux_2_{max(17, *minors)}" if minors else "linux"
        tag = f"py3-none-{system}_{platform.machine()}"
        build_data.update(force_include=package, shared_scripts=scripts, tag=tag, pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.built.cleanup()
