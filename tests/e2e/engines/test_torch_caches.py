"""What a plain run has put in torch's compile caches is found by an instrumented one."""

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine


def test_caches_filled_without_us_are_hit_with_us(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    command, variables = ["python", PROGRAMS / "torch_caches.py", cache / "saved"], {"TORCHINDUCTOR_CACHE_DIR": cache}
    plain, ours = (
        Launch(tmp_path_factory.mktemp("run"), command, "vllm", variables, launcher).finish()
        for launcher in (False, True)
    )
    assert (plain.result["hits"], ours.result["hits"]) == (0, 1)
    assert plain.result["outputs"] == ours.result["outputs"]
    seen = [(s["compile.kind"], s["compile.backend"], s["compile.cache"]) for s in ours.telemetry.spans("compile")]
    assert seen == [("dynamo", "inductor", "hit"), ("aot_load", "inductor", "hit")]
    assert list(cache.glob(f"fxgraph/*/{ours.telemetry.spans('compile')[0]['compile.cache.key']}"))
