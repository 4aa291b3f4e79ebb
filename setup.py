"""The build steps that pyproject.toml cannot express: compiling bpf/, and shipping the sources of kmod/."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Command, setup
from setuptools.command.build import build

# What kbuild leaves behind when the module was built in place.
KBUILD_PRODUCTS = (".*", "*.o", "*.ko", "*.mod", "*.mod.c", "Module.symvers", "modules.order", "__pycache__")


class BuildKernelParts(Command):
    editable_mode = False  # set by setuptools

    def initialize_options(self) -> None:
        self.build_lib: str | None = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self) -> None:
        compile_bpf = [sys.executable, "scripts/build_bpf.py"]
        if self.editable_mode:  # the checkout is the package, and has kmod/ beside it
            subprocess.run(compile_bpf, check=True)
            return
        package = Path(str(self.build_lib), "pktrace")
        subprocess.run([*compile_bpf, str(package / "collect")], check=True)
        shutil.rmtree(package / "kmod_source", ignore_errors=True)
        shutil.copytree("kmod", package / "kmod_source", ignore=shutil.ignore_patterns(*KBUILD_PRODUCTS))


class Build(build):
    sub_commands = [*build.sub_commands, ("build_kernel_parts", None)]  # noqa: RUF012


setup(cmdclass={"build": Build, "build_kernel_parts": BuildKernelParts})
