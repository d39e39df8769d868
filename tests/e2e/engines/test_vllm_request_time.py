"""Each part of a request's time, in a scene whose answer is known by construction, on one real `vllm serve`."""

import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.load import reading
from otel_llm_inference.schema import attr
from support import slowing
from support.launching import FORKED
from support.recordings import metrics_alone
from support.vllm_server import Server
from unit.report.reporting import data, missing, words

pytestmark = pytest.mark.engine
STEP, TOKEN, BUDGET, SLOTS, BLOCKS = 0.02, 0.002, 256, 4, 150
HELD_SECONDS = 3
INPUTS, ANTS = 64, 24
OF_REQUESTS = "queueing", "interference", "slow-server", "preemption", "abandoned-request", "failed-request"
CONNECTOR = {"kv_connector": "SlowConnector", "kv_connector_module_path": "rig_connector", "kv_role": "kv_both"}
FLAGS = (
    *("--max-num-seqs", SLOTS, "--max-num-batched-tokens", BUDGET, "--block-size", 16, "--max-model-len", 2300),
    *("--num-gpu-blocks-override", BLOCKS, "--enable-lora", "--max-loras", 1, "--lora-modules", "fr=.", "de=."),
    *("--kv-transfer-config", json.dumps(CONNECTOR), "--middleware", "rig_middleware.Blocking"),
    *("--scheduling-policy", "priority"),
)


class Scenes:
    def __init__(self, server, pool):
        self.server, self.pool, self.waited, self._sent = server, pool, {}, []
        self.known_over = {}
        self.used = defaultdict(Counter)  # by tenant, as the replies say

    def send(self, name, prompt=8, tokens=10, tenant="mice", headers=None, inputs=1, pause=0.15, **body):
        """It returns once the request is on its way."""
        draw = random.Random(name)
        prompts = [[draw.randint(3, 900) for _ in range(prompt)] for _ in range(inputs)]
        body |= {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}

        def ask():
            began = time.monotonic()
            with self.server.post(name, body, **{"X-Team": tenant}, **headers or {}) as reply:
                *_, last, done = reply.read().removesuffix(b"\n\n").split(b"\n\n")
            self.waited[name] = time.monotonic() - began
            # The server reads its clock after its last write, and a client can be quicker. Its event loop has done
            # that before it answers anything else.
            with self.server.post(name, {}, "no-such-path") as reply:
                self.known_over[name] = time.monotonic() - began
            assert done == b"data: [DONE]"
            usage = json.loads(last.removeprefix(b"data: "))["usage"]
            return tenant, {
                "requests": inputs,
                "input_tokens": usage["prompt_tokens"],
                "output_tokens": usage["completion_tokens"],
            }

        self._sent.append(self.pool.submit(ask))
        time.sleep(pause)

    def end(self):
        while self._sent:
            tenant, usage = self._sent.pop().result()
            self.used[tenant].update(usage)

    def play(self):
        send, end = self.send, self.end
        send("first"), end()
        send("alone", 200, 100), end()
        send("frozen-0", tokens=100), send("frozen-1", tokens=100), time.sleep(0.5)
        send("whale", 2000, 1, "whales"), send("behind"), end()
        for at in range(SLOTS):
            send(f"seated-{at}", tokens=100, priority=5)
        send("standing"), end()
        send("hoarder", 1500, 150), time.sleep(3.2), send("needy", 1000, 1), send("behind-needy"), end()
        send("older", 1100, 250), send("younger", 1100, 200), end()
        send("french", tokens=100, model="fr"), send("german", model="de"), end()
        send("grammar", structured_outputs={"regex": "[w0-9 ]*"}), end()
        send("transfer", 40, kv_transfer_params={"load_seconds": HELD_SECONDS}), end()
        send("slowed", tokens=120), time.sleep(0.4), slowing.in_worker(self.server, "device", 20, 50), end()
        send("compiled", tokens=60), slowing.in_worker(self.server, "compile", 1, 1000), end()
        send("blocked", headers={"X-Block": "1.5"}), end()
        send("batch", 2, 5, "batchers", inputs=INPUTS, pause=0.6), send("behind-batch"), end()
        for at in range(ANTS):
            send(f"ant-{at}", 2, 12, "ants", pause=0)
        time.sleep(0.6), send("behind-ants"), end()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    options = {"step_ms": STEP * 1e3, "token_us": TOKEN * 1e6, "is_async": True, "orders": str(folder)}
    options["grammar_seconds"] = HELD_SECONDS
    variables = FORKED | {"OTEL_LLM_INFERENCE_TENANT": "header:X-Team", "OTEL_LLM_INFERENCE_STALL_SECONDS": 2}
    with (
        Server(folder, options, *FLAGS, is_recorded=True, variables=variables) as server,
        ThreadPoolExecutor(ANTS + 1) as pool,
    ):
        (scenes := Scenes(server, pool)).play()
        server.stop()

    def command(*arguments):
        return CliRunner().invoke(main, [*arguments, str(server.recording)])

    everyone = json.loads(command("explain", "--json", "--slowest", "999").stdout)["requests"]
    rows = {row["response_id"].removeprefix("cmpl-"): row for row in reversed(everyone)}  # a call's slowest
    return SimpleNamespace(
        rows=rows,
        everyone=everyone,
        waited=scenes.waited,
        known_over=scenes.known_over,
        used=scenes.used,
        command=command,
        recording=server.recording,
    )


def about(seconds):
    """A busy machine adds to each step."""
    return pytest.approx(seconds * 1.1, rel=0.25)


def culprits(run, name, part):
    ids = {row["id"]: name for name, row in run.rows.items()}
    return [ids[each["id"]] for each in run.rows[name]["delayed_by"] if each["part"] == part]


def test_parts_add_up_to_what_the_client_waited(run):
    assert run.rows.keys() == run.waited.keys()
    for name, row in run.rows.items():
        assert sum(row["parts"].values()) == pytest.approx(row["seconds"], abs=1e-4)
        assert row["seconds"] <= run.known_over[name]
        for delay in row["delayed_by"]:
            assert delay["seconds"] <= row["parts"][delay["part"]] + 1e-5
    later = [name for name in run.rows if name != "first" and not name.startswith("ant-")]
    assert sum(run.rows[name]["seconds"] for name in later) > 0.98 * sum(run.waited[name] for name in later)


def test_a_request_alone_has_only_its_own_work(run):
    row = run.rows["alone"]
    assert (row["parts"]["prefill"], row["parts"]["decode"]) == (about(STEP + 200 * TOKEN), about(99 * (STEP + TOKEN)))
    assert (row["delayed_by"], "interference" in row["parts"]) == ([], False)


def test_streams_that_froze_name_the_prompt_and_its_tenant(run):
    for name in "frozen-0", "frozen-1":
        first = run.rows[name]["delayed_by"][0]
        assert run.rows[name]["parts"]["interference"] == about(2000 * TOKEN)
        assert (first["id"], first["tenant"], first["seconds"]) == (
            run.rows["whale"]["id"],
            "whales",
            about(2000 * TOKEN),
        )
    assert run.rows["whale"]["parts"]["prefill"] == about(2000 * TOKEN + 8 * STEP)


@pytest.mark.parametrize(
    ("name", "part", "seconds", "first"),
    [
        ("behind", "queue.token_budget", 7 * (BUDGET * TOKEN + STEP) - 0.15, "whale"),
        ("standing", "queue.batch_slots", 100 * (STEP + SLOTS * TOKEN) - 0.65, "seated-"),
        ("needy", "queue.kv_blocks", 150 * (STEP + TOKEN) - 0.2, "hoarder"),
        ("behind-needy", "queue.kv_blocks", 150 * (STEP + TOKEN) - 0.35, "hoarder"),
        ("german", "queue.lora", 100 * (STEP + TOKEN) - 0.15, "french"),
        ("grammar", "queue.grammar", HELD_SECONDS, None),
        ("transfer", "queue.kv_transfer", HELD_SECONDS, None),
        ("slowed", "slowdown", 20 * 0.05, None),
        ("blocked", "server", 1.5, None),
    ],
)
def test_time_goes_to_what_held_a_request_back(run, name, part, seconds, first):
    assert run.rows[name]["parts"][part] == about(seconds)
    found = culprits(run, name, part)
    assert found[0].startswith(first) if first else not found


def test_a_compile_is_no_slowdown(run):
    parts = run.rows["compiled"]["parts"]
    assert parts["compile"] >= 1 > parts.get("slowdown", 0)


def test_a_preempted_request_names_who_displaced_it(run):
    # The two outgrow the pool after about 90 tokens each, and the older has 160 more to go.
    assert run.rows["younger"]["parts"]["preempted"] > 140 * STEP
    assert culprits(run, "younger", "preempted") == ["older"]
    assert "preempted" not in run.rows["older"]["parts"]


def test_nobody_is_blamed_who_was_not_there(run):
    def times(row):
        start = datetime.fromisoformat(row["start"]).timestamp()
        return start, start + row["seconds"]

    by_id = {row["id"]: times(row) for row in run.rows.values()}
    for row in run.rows.values():
        for delay in (each for each in row["delayed_by"] if each["sequences"] == 1):
            (start, end), (other_start, other_end) = times(row), by_id[delay["id"]]
            assert min(end, other_end) - max(start, other_start) >= delay["seconds"] - 0.05


def test_explain_takes_any_id_and_says_who_did_it(run):
    row = run.rows["frozen-0"]
    texts = {run.command("explain", id).stdout for id in (row["id"], row["response_id"], row["trace_id"], "frozen-0")}
    [text] = texts
    assert f"{run.rows['whale']['id']} (tenant whales) was in prefill" in text
    assert "--long-prefill-token-threshold" in text
    unknown = run.command("explain", "frozen-9")
    assert (unknown.exit_code, "no request with the id 'frozen-9'" in unknown.stderr) == (2, True)


def test_the_report_names_the_prompt_and_what_stalled_requests_waited_for(run):
    findings = {each["name"]: each for each in json.loads(run.command("report", "--json").stdout)["findings"]}
    assert run.rows["whale"]["id"] in findings["interference"]["evidence"][0]
    stalls = reading.read([run.recording]).stalls
    waits = [
        (each.attributes[attr.REQUEST_ID], each.attributes.get(attr.WAITING_FOR))
        for each in stalls
        if each.attributes[attr.STALL_KIND] == "starved"
    ]
    assert waits == [(run.rows["grammar"]["id"], "grammar"), (run.rows["transfer"]["id"], "kv_transfer")]


def test_one_call_of_many_inputs_is_blamed_for_the_whole_wait(run):
    [call], wait = run.rows["behind-batch"]["delayed_by"], run.rows["behind-batch"]["parts"]["queue.batch_slots"]
    assert (call["response_id"], call["tenant"], call["sequences"]) == ("cmpl-batch", "batchers", INPUTS)
    assert call["seconds"] == pytest.approx(wait, rel=0.01)
    assert wait > run.waited["behind-batch"] / 2
    assert (
        f"cmpl-batch (a call of {INPUTS} sequences, tenant batchers)" in run.command("explain", "behind-batch").stdout
    )


def test_that_call_is_summed_up(run):
    text = run.command("explain", "batch").stdout
    tokens = f"{run.used['batchers']['output_tokens']} output tokens"
    assert not missing(text, f"{INPUTS} sequences", "batchers", tokens, run.rows["behind-batch"]["id"])
    assert len(text.splitlines()) < 45


def test_a_flood_is_blamed_on_its_tenant(run):
    row = run.rows["behind-ants"]
    [tenant], wait = row["delayed_by_tenants"], row["parts"]["queue.batch_slots"]
    assert (tenant["tenant"], tenant["seconds"]) == ("ants", pytest.approx(wait, rel=0.01))
    assert "Requests of tenant ants held the slots" in " ".join(row["explanation"])


def test_only_the_request_behind_lower_priorities_is_told_so(run):
    [row] = [each for each in run.everyone if each["lower_priority_seconds"]]
    assert (row["response_id"], run.rows["seated-0"]["priority"]) == ("cmpl-standing", 5)
    assert row["lower_priority_seconds"] == pytest.approx(row["parts"]["queue.batch_slots"], rel=0.1)
    assert "priority 5" in words(run.command("explain", "seated-0").stdout)


def test_the_tenants_have_what_their_clients_were_told_with_or_without_spans(run):
    traced, counted = (data(each)["tenants"] for each in (run.recording, metrics_alone(run.recording)))
    assert {each["name"]: {field: each[field] for field in run.used["mice"]} for each in traced} == run.used
    sums = (
        "requests",
        "input_tokens",
        "output_tokens",
        "step_seconds",
        "block_seconds",
        "delay_suffered",
        "delay_caused",
    )
    for first, second in zip(traced, counted, strict=True):
        assert (first["source"], second["source"], first["exact"], second["exact"]) == ("spans", "counters", True, True)
        assert [second[each] for each in sums] == pytest.approx([first[each] for each in sums], abs=0.01)


@pytest.mark.parametrize("tenant", ["whales", "batchers", "ants"])
def test_a_tenant_caused_what_its_victims_lost_to_it(run, tenant):
    lost = sum(row["own_call_seconds"] for row in run.everyone if row["tenant"] == tenant)
    delays = (each for row in run.everyone for each in row["delayed_by_tenants"] if each["tenant"] == tenant)
    lost += sum(each["seconds"] + each["other_seconds"] for each in delays)
    [found] = [each for each in data(run.recording)["tenants"] if each["name"] == tenant]
    assert found["delay_caused"] == pytest.approx(lost, rel=0.15)


def test_the_metrics_alone_judge_the_requests_as_their_spans_do(run):
    traced, counted = data(run.recording), data(metrics_alone(run.recording))
    assert (len(traced["requests"]), counted["requests"]) == (counted["totals"]["requests"], [])
    assert counted["throughput"] == pytest.approx(traced["throughput"])
    for name, figures in traced["latency"].items():
        assert [counted["latency"][name][each] for each in ("count", "mean")] == pytest.approx(
            [figures["count"], figures["mean"]]
        )
    first, second = (
        {it["name"]: (it["severity"], it["count"]) for it in each["findings"] if it["name"] in OF_REQUESTS}
        for each in (traced, counted)
    )
    assert "interference" in first
    assert first == second
    assert "incomplete-data" not in [each["name"] for each in traced["findings"]]
