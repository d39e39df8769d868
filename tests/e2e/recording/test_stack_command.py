"""`otel-llm-inference stack`, from an editable install. tests/extended runs it from a wheel."""

import subprocess

import pytest
import yaml

from e2e.recording.running import COMMAND
from support.launching import CHECKOUT


def stack(folder):
    return subprocess.run([COMMAND, "stack", folder], capture_output=True, text=True, umask=0o077)


def test_all_that_compose_mounts_is_written_for_anyone_to_read(tmp_path):
    folder = tmp_path / "new/my stack"
    assert f"cd '{folder}' && docker compose up -d" in stack(folder).stdout
    services = yaml.safe_load((folder / "docker-compose.yml").read_text())["services"].values()
    mounts = [each.partition(":")[0] for service in services for each in service["volumes"] if each.startswith("./")]
    assert mounts
    for mount in mounts:
        subprocess.run(["diff", "-r", CHECKOUT / mount, folder / mount], check=True)
    modes = {(each.is_dir(), each.stat().st_mode & 0o777) for each in folder.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


@pytest.mark.parametrize(
    ("name", "cause"), [("server-config/jaeger/jaeger.yaml", "exists"), ("dashboards", "is not a")]
)
def test_a_file_in_the_way_is_named_and_nothing_is_written(tmp_path, name, cause):
    (mine := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    done = stack(tmp_path)
    assert done.returncode == 2
    assert f"{mine} {cause}" in done.stderr
    assert [(each, each.read_text()) for each in tmp_path.rglob("*") if each.is_file()] == [(mine, "mine")]
