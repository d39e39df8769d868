"""A window that would take the engine's memory is refused. The cgroups here are made up, in the kernel's layout."""

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.load import memory
from unit.store.keeping import Keeper

MB = 1 << 20
V2 = "0::/", "memory.max", "memory.current", "active_file {0}\ninactive_file {0}\nshmem 9"
V1 = "4:memory:/pod/own\n1:cpu:/", "memory/pod/memory.limit_in_bytes", "memory/pod/memory.usage_in_bytes"
V1 += ("total_active_file {0}\ntotal_inactive_file {0}",)


@pytest.mark.parametrize("layout", [V1, V2])
@pytest.mark.parametrize(("limit", "cached", "code"), [(100 * MB, 0, 2), (100 * MB, 20 * MB, 0), ("max", 0, 0)])
def test_a_window_is_read_only_if_the_container_has_room(tmp_path, monkeypatch, layout, limit, cached, code):
    membership, limit_file, usage_file, stat = layout
    (cgroup := (tmp_path / limit_file).parent).mkdir(parents=True, exist_ok=True)
    files = {"own": membership, limit_file: limit, usage_file: 99 * MB, cgroup / "memory.stat": stat.format(cached)}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setenv("OTEL_LLM_INFERENCE_BLACKBOX_DIR", str(tmp_path / "box"))
    keeper = Keeper(tmp_path / "box/history")
    keeper.serve(*(f"r{number}" for number in range(200)))
    keeper.end()
    result = CliRunner().invoke(main, ["report"], catch_exceptions=False)
    assert (result.exit_code, "has 1 MB left" in result.stderr) == (code, bool(code))
    assert CliRunner().invoke(main, ["save", "--out", str(tmp_path / "saved")]).exit_code == 0
