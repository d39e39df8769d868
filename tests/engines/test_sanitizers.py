"""Runs the tests that drive the C again, on a copy of it that is built with AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.launching import CHECKOUT, QUIET, programs_of

pytestmark = pytest.mark.engine

# Signed sums wrap in the real build too.
FLAGS = "-shared -fPIC -g -O1 -fwrapv -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"
TESTS = [
    "tests/unit/test_extension_checks.py",
    "tests/unit/test_journal.py",
    "tests/unit/test_paging.py",
    "tests/unit/test_hand_on.py",
    "tests/engines/vllm/test_worker_steps.py",
    *(
        f"tests/engines/vllm/test_exact_counts.py::test_figures_equal_a_direct_count[{scenario}-False]"
        for scenario in ("full attention", "windows")
    ),
]
BUILD = "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'), sysconfig.get_path('include'), sep='\\n')"
OVERRUN = "import ctypes; short = bytes(1000); ctypes.memmove(id(short), bytes(2000), 2000)"


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The variables with which Python imports the sanitized copy."""
    if sys.platform != "linux" or not shutil.which("gcc") or not Path(library("libasan.so")).is_absolute():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("this needs Linux, gcc and its libasan")
    root, package = tmp_path_factory.mktemp("sanitized"), "otel_llm_inference"
    native = (
        shutil.copytree(CHECKOUT / "src" / package, root / package, ignore=shutil.ignore_patterns("*.so")) / "native"
    )
    # The engine's Python need not be this one.
    suffix, headers = subprocess.check_output([programs_of("vllm") / "python", "-c", BUILD], text=True).splitlines()
    built = native / f"_speedups{suffix}"
    subprocess.run(["gcc", *FLAGS.split(), "-I", headers, *native.glob("*.c"), "-o", built], check=True)
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "OTEL_", "_OTEL_"))}
    return (
        variables
        | QUIET
        | {
            "PYTHONPATH": str(root),
            # ASan must be loaded first, and must find the C++ library that torch throws its exceptions with.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            # Python's own allocator would hide a use of a freed object.
            "PYTHONMALLOC": "malloc",
            # Python frees little at exit, and the extension has a handler of its own for SIGBUS.
            "ASAN_OPTIONS": "detect_leaks=0:handle_sigbus=0:malloc_context_size=2:quarantine_size_mb=64",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        }
    )


def run(variables, *arguments):
    command = [programs_of("vllm") / "python", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, env=variables, capture_output=True, text=True, errors="replace")


def test_the_sanitized_copy_is_the_one_in_use_and_an_overrun_is_caught(sanitized):
    result = run(
        sanitized, "-uc", f"from otel_llm_inference import native; print(native.extension.__file__); {OVERRUN}"
    )
    assert result.stdout.startswith(sanitized["PYTHONPATH"])
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


def test_the_sanitizers_find_nothing(sanitized, tmp_path):
    """A finding ends the process. Its report goes to the real stderr, so pytest must leave that alone."""
    options = "-q", "--capture=sys", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"
    result = run(sanitized, "-m", "pytest", *options, f"--relay-to={os.devnull}", *TESTS)
    assert result.returncode == 0, result.stdout[-10000:] + result.stderr[-10000:]
