"""Two real `vllm serve` with a real model on the CPU, NIXL between them, and a small proxy in front."""

import json
import random
import time
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.load import reading
from otel_llm_inference.schema import attr, metric, span
from support.launching import free_port
from support.rig.rig_engine import model_with_tokenizer
from support.vllm_server import Server

pytestmark = pytest.mark.engine
PROMPT, OUTPUT, BLOCK, LEASE = 300, 12, 32, 12
CALLER = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def node(folder, role, model):
    connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    connector["kv_connector_extra_config"] = {"kv_lease_duration": LEASE}
    flags = "--load-format", "dummy", "--block-size", BLOCK, "--kv-cache-memory-bytes", 1 << 24, "--max-num-seqs", 4
    variables = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()}
    variables |= {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": 1,
    }
    flags += "--kv-transfer-config", json.dumps(connector), "--distributed-executor-backend", "uni"
    return Server(folder, {}, *flags, model=model, environment="vllm-nixl", is_recorded=True, variables=variables)


def proxy(prefiller, decoder, name, seed, pause=0.0, **headers):
    """What the client gets, and how long it waited. With no decoder, the second half is never asked for."""
    draw, began = random.Random(seed), time.monotonic()
    body = {"prompt": [draw.randint(3, 900) for _ in range(PROMPT)], "max_tokens": OUTPUT, "ignore_eos": True}
    first = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
    params = json.load(prefiller.post(name, first, **headers))["kv_transfer_params"]
    time.sleep(pause)
    reply = decoder and json.load(decoder.post(name, body | {"kv_transfer_params": params}, **headers))
    return reply, time.monotonic() - began


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with ExitStack() as stack:
        model = model_with_tokenizer(tmp_path_factory.mktemp("model"))["model"]  # NIXL compares its path
        nodes = [node(tmp_path_factory.mktemp(role), role, model) for role in ("kv_producer", "kv_consumer")]
        for each in nodes:
            stack.callback(each.kill)
        prefiller, decoder = (each.__enter__() for each in nodes)
        replies = {"plain": proxy(prefiller, decoder, "plain", 1)}
        proxy(prefiller, None, "abandoned", 4)
        replies["traced"] = proxy(prefiller, decoder, "traced", 2, traceparent=CALLER)
        replies["slow-proxy"] = proxy(prefiller, decoder, "slow-proxy", 3, pause=7)
        replies["again"] = proxy(prefiller, decoder, "again", 1)
        time.sleep(LEASE - 4)
        theirs = urllib.request.urlopen(f"{decoder.url}/metrics").read().decode()
        for each in nodes:
            each.stop()
    folders = [each.recording for each in nodes]

    def command(*arguments, given=folders):
        result = CliRunner().invoke(main, [*arguments, *map(str, given)])
        assert result.exit_code == 0, result.output
        return result.stdout

    return SimpleNamespace(replies=replies, theirs=theirs, folders=folders, command=command)


def test_a_fleets_totals_count_each_request_and_token_once(run):
    totals, usages = reading.read(run.folders).totals, [reply["usage"] for reply, _ in run.replies.values()]
    tokens = totals.by(metric.TOKENS, attr.TOKEN_TYPE)
    assert totals.samples(metric.REQUEST_DURATION) == totals.samples(metric.TIME_TO_FIRST_TOKEN) == len(usages)
    assert tokens["output"] == sum(each["completion_tokens"] for each in usages)
    assert tokens["input"] == sum(each["prompt_tokens"] for each in usages) + PROMPT  # and the abandoned one
    assert tokens["cached"] == PROMPT // BLOCK * BLOCK  # the one repeat, on the prefill node


def test_the_decoder_tells_transferred_tokens_from_cached_ones(run):
    decoder = reading.read(run.folders[1:])
    assert decoder.totals.by(metric.TOKENS, attr.TOKEN_TYPE).keys() == {"transferred", "output"}
    [moved] = [
        line.split()[-1] for line in run.theirs.splitlines() if line.startswith("vllm:nixl_bytes_transferred_sum")
    ]
    assert sum(each.transferred_bytes for each in decoder.requests) == float(moved)


def test_each_node_has_its_role(run):
    for folder, role in zip(run.folders, ("prefill", "decode"), strict=True):
        assert reading.read([folder]).totals.by(metric.ENGINE_ROLE, attr.ENGINE_ROLE) == {role: 1}


def test_the_halves_share_a_trace_with_or_without_a_context(run):
    firsts, seconds = ({each.response_id: each for each in reading.read([folder]).requests} for folder in run.folders)
    for name, second in seconds.items():
        assert (second.trace_id, second.prefill_id) == (firsts[name].trace_id, firsts[name].id)
    assert seconds["cmpl-traced"].trace_id == CALLER.split("-")[1]
    assert len({each.trace_id for each in seconds.values()}) == len(seconds)


def test_blocks_under_a_lease_are_no_leak(run):
    prefiller = reading.read(run.folders[:1])
    leases = {each.response_id: each.lease for each in prefiller.requests}
    assert (leases["cmpl-slow-proxy"].seconds > 7, leases["cmpl-slow-proxy"].has_expired) == (True, False)
    assert (leases["cmpl-abandoned"].blocks, leases["cmpl-abandoned"].has_expired) == (-(-PROMPT // BLOCK), True)
    assert not prefiller.spans(span.KV_CACHE_RETAINED)
    assert "leak" not in {each["name"] for each in json.loads(run.command("report", "--json"))["findings"]}


def test_explain_tells_one_story(run):
    [row] = json.loads(run.command("explain", "--json", "slow-proxy"))["requests"]
    assert row["seconds"] == pytest.approx(run.replies["slow-proxy"][1], rel=0.03)
    assert sum(row["parts"].values()) == pytest.approx(row["seconds"], abs=1e-3)
    assert row["parts"]["server"] > 7 > row["parts"]["queue.kv_transfer"] > 0
    phases = [each["phase"] for each in row["timeline"]]
    assert phases.index("prefill") < phases.index("proxy") < phases.index("transfer") < phases.index("decode")
    assert "came from the prefill node" in run.command("explain", "slow-proxy")


def test_the_abandoned_prefill_is_a_finding_and_no_success(run):
    found = json.loads(run.command("report", "--json"))
    [expired] = [each for each in found["findings"] if each["name"] == "expired-lease"]
    assert (expired["count"], "cmpl-abandoned" in expired["evidence"][0]) == (1, True)
    assert reading.read(run.folders).totals.sum(metric.KV_EXPIRED_LEASES) == 1
    assert found["latency"]["duration"]["count"] == len(run.replies)
    assert "failed-transfer" not in {each["name"] for each in found["findings"]}
