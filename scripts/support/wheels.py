"""Keeps the Python files of published wheels in a cache. Nothing in them is installed or run."""

import io
import os
import runpy
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from urllib.request import Request, urlopen

_environments = runpy.run_path(str(Path(__file__).parents[1] / "environments.py"))
CACHE = _environments["CACHE"] / "sources"
_KEPT = (".py", ".dist-info/METADATA", ".dist-info/RECORD")
_PLATFORM = ("--python-platform", "x86_64-manylinux_2_39", "--python-version", "3.12")


class Unavailable(Exception):
    pass


class _Remote(io.RawIOBase):
    """A file that is read by HTTP ranges, since nearly all of an engine's wheel is compiled kernels."""

    def __init__(self, url: str) -> None:
        self._url, self._at = url, 0
        with self._open(0, 0) as response:
            if response.status != 206:
                raise Unavailable(f"{url} is not served in ranges. Unpack the wheel and give its folder instead.")
            self._size = int(response.headers["Content-Range"].rpartition("/")[2])

    def _open(self, first: int, last: int):
        return urlopen(Request(self._url, headers={"Range": f"bytes={first}-{last}"}), timeout=180)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer) -> int:
        if self._at >= self._size:
            return 0
        with self._open(self._at, min(self._at + len(buffer), self._size) - 1) as response:
            data = response.read()
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def locate(requirement: str) -> tuple[str, str, str]:
    """The name, version and wheel's address of the newest release that fits, in whichever index uv is set to use."""
    options = ("--no-deps", "--only-binary", ":all:", "--no-python-downloads", "--format", "pylock.toml", *_PLATFORM)
    command = [_environments["uv_program"](), "pip", "compile", "-", "--python", sys.executable, *options]
    variables = {"UV_SYSTEM_CERTS": "1", **os.environ}
    answer = subprocess.run(command, input=requirement, capture_output=True, text=True, env=variables)
    if answer.returncode:
        raise Unavailable(f"uv found no wheel for {requirement}: {answer.stderr.strip()}")
    [package] = tomllib.loads(answer.stdout)["packages"]
    return package["name"], package["version"], package["wheels"][0]["url"]


def source_of(distribution: str, version: str) -> Path:
    folder = CACHE / f"{distribution}-{version}"
    if folder.exists():
        return folder
    *_, url = locate(f"{distribution}=={version}")
    print(f"Downloading the Python files of {distribution} {version} ...", file=sys.stderr, flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    try:
        with (
            tempfile.TemporaryDirectory(dir=CACHE) as scratch,
            zipfile.ZipFile(io.BufferedReader(_Remote(url), 2 << 20)) as wheel,
        ):
            members = [each for each in wheel.infolist() if each.filename.endswith(_KEPT)]
            wheel.extractall(Path(scratch, "whole"), sorted(members, key=lambda each: each.header_offset))
            Path(scratch, "whole").rename(folder)
    except (OSError, zipfile.BadZipFile) as error:
        raise Unavailable(f"{distribution} {version} could not be unpacked: {error}") from error
    return folder
