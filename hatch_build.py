"""Compiles the optional C extension. Where that fails, the package is built without it, unless it is required."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

MODULE = "otel_llm_inference.native._speedups"
# An installer hides a build's warnings, so a wheel that is meant for others must fail instead.
REQUIRED_VARIABLE = "_OTEL_LLM_INFERENCE_REQUIRE_EXTENSION"
# It runs on cold caches, where the larger code of -O3 is slower. Sums of an engine's numbers may wrap.
FLAGS = ["-O2", "-fwrapv", "-fvisibility=hidden", "-fno-plt"]


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.mkdtemp()
        sources = Path(self.root, "src/otel_llm_inference/native")
        extension = Extension(MODULE, sorted(map(str, sources.glob("*.c"))), extra_compile_args=FLAGS)
        command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
        command.build_lib = command.build_temp = self._folder
        command.ensure_finalized()
        built = Path(command.get_ext_fullpath(MODULE))
        try:
            command.run()
        except Exception as error:
            if os.environ.get(REQUIRED_VARIABLE):
                shutil.rmtree(self._folder)
                self.app.abort(f"{REQUIRED_VARIABLE} is set, and the C extension could not be built: {error}")
            self.app.display_warning(f"The C extension is left out, and its slower Python twin will be used: {error}")
            if version == "editable":  # one from older sources would not fit
                (sources / built.name).unlink(missing_ok=True)
            return
        if version == "editable":  # replaced in one step, since a running engine may have it mapped
            os.replace(shutil.copy(built, sources / f"{os.getpid()}.so"), sources / built.name)
        else:
            build_data["force_include"][str(built)] = built.relative_to(self._folder).as_posix()
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
