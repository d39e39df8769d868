"""A hang and then a SIGKILL, in a worker of the real vLLM."""

import gzip
import re

import pytest

from e2e.faults.toy import blackbox
from support.launching import PROGRAMS, Launch
from support.on_the_host import Shell, unpacked

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    command = ["python", PROGRAMS / "vllm_troubled.py", folder]
    with Launch(folder, command, "vllm", {"OTEL_LLM_INFERENCE_STALL_SECONDS": 2}) as run:
        run.wait_for(lambda: run.telemetry.spans("stall"), "a stall")
        (folder / "go").touch()
        return run.finish(1)


def test_the_hang_is_reported_before_it_ends_and_the_pause_and_the_compile_are_not(run):
    stall = run.telemetry.span("stall", {"stall.recovered": False})
    assert run.telemetry.spans("compile", {"stage": "serving"})[0].seconds > 2
    assert (stall["step.number"], stall["step.ranks_not_returned"]) == (5, [0])
    assert set(stall["request.ids"]) == set(run.truth()["batches"][4])
    assert re.match(
        r"Process \d+ \(rank 0\), which did not answer\n Thread 0, which holds the GIL", stall["code.stacktrace"]
    )
    assert "in run_batch" in stall["code.stacktrace"]
    assert run.telemetry.span("stall", {"stall.recovered": True})["step.number"] == 5


def test_the_record_names_the_fatal_steps_batch(run):
    truth, crash = run.truth(), run.telemetry.span("crash")
    assert (crash["step.number"], set(crash["request.ids"])) == (len(truth["batches"]), set(truth["batches"][-1]))
    text = blackbox(run.blackbox).stdout
    step = re.search(r"\nStep 40 .*DID NOT END; waiting for rank 0\n((?:  .*\n)+)", text)[1]
    rows = {id: (int(prompt), int(blocks)) for prompt, blocks, id in re.findall(r"(\d+) +\d+ +(\d+) +(\S+)", step)}
    assert rows == {id: (truth["batches"][0][id], truth["peaks"][id]) for id in truth["batches"][-1]}
    assert "tensor_parallel_size=2" in text
    assert f"blocks={truth['blocks']}, block_size=32" in text


def test_no_prompt_is_in_any_file_or_span(run):
    files = [path for path in run.blackbox.rglob("*") if path.is_file()]
    stored = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files]
    assert len(stored) >= 8
    [(history, *_)] = Shell(run.blackbox).segments
    stored.append(unpacked(history))
    told = str([(span.attributes, span.error) for span in run.telemetry.all_spans] + run.log).encode()
    assert not re.search(rb"SECRETMARKER|w777|777, ?777", b"".join([*stored, told]))
