"""Records the loads in tests/samples/tuning on real vLLM: `cd tests && python -m support.tuning_samples [NAME...]`.

The device is the rig's, with a made-up GPU's curve. A busy host adds slowdowns, so use a quiet one.
"""

import gzip
import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from support.launching import CHECKOUT
from support.recordings import lines, without_this_machine
from support.vllm_server import Server

SAMPLES = CHECKOUT / "tests/samples/tuning"
DEVICE = {"curve": "8b", "noise": 0.02}
ARGUMENTS = "--served-model-name", "rig", "--block-size", 16, "--max-model-len", 16384
ARGUMENTS += "--hf-overrides", '{"max_position_embeddings": 16384}', "--distributed-executor-backend", "uni"


class Load(NamedTuple):
    requests: int
    rate: float = 0  # of Poisson arrivals, a second
    clients: int = 0  # that each wait for an answer, in place of a rate
    slots: int = 128
    budget: int = 2048
    blocks: int = 20000
    prompt: tuple = 100, 700  # the least and the most tokens
    output: tuple = 40, 200
    long_share: float = 0  # of prompts, which have 8,000 to 14,000 tokens
    is_async: bool = True


LOADS = {
    "healthy": Load(160, 4),
    "short-of-slots": Load(180, 5, slots=8),
    "long-prompts": Load(180, 4, budget=16384, output=(20, 100), long_share=0.08),
    "overloaded": Load(160, 28, prompt=(2000, 4000), output=(20, 100)),
    "short-of-blocks": Load(160, 5, blocks=1100, prompt=(700, 1500), output=(80, 260)),
    "synchronous": Load(150, 12, output=(20, 60), is_async=False),
    "chats": Load(160, clients=16, blocks=2000, prompt=(100, 400), output=(30, 120)),
}


def _ask(server, name, prompt, tokens):
    """The tokens of the answer."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
    with server.post(name, body) as reply:
        assert reply.status == 200, reply.read()
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {")]
    return [token for each in chunks for token in each["choices"][0]["token_ids"]]


def _words(chance, count):
    return chance.choices(range(3, 1000), k=count)


def _chat(server, load):
    """Each client has two conversations with one system prompt, and goes from one to the other."""

    def client(number):
        chance = random.Random(number)
        histories = [_words(random.Random("system"), 200) for _ in range(2)]
        for turn in range(load.requests // load.clients):
            history = histories[turn % 2]
            history += _words(chance, chance.randint(*load.prompt))
            history += _ask(server, f"c{number}-{turn}", history, chance.randint(*load.output))

    with ThreadPoolExecutor(load.clients) as clients:
        list(clients.map(client, range(load.clients)))


def _send(server, load):
    chance, at, plan = random.Random(0), 0, []
    for _ in range(load.requests):
        at += chance.expovariate(load.rate)
        size = chance.randint(*((8000, 14000) if chance.random() < load.long_share else load.prompt))
        plan.append((at, _words(chance, size), chance.randint(*load.output)))
    with ThreadPoolExecutor(load.requests) as clients:
        began, asked = time.monotonic(), []
        for number, (at, *request) in enumerate(plan):
            time.sleep(max(0, began + at - time.monotonic()))
            asked.append(clients.submit(_ask, server, f"r{number}", *request))
        for each in asked:
            each.result()


def _keep(recording, sample):
    shutil.rmtree(sample, ignore_errors=True)
    sample.mkdir(parents=True)
    for signal in "traces", "metrics":
        text = without_this_machine("".join(lines(recording, signal)), recording.parent)
        (sample / f"{signal}-000001.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def record(load, sample):
    flags = "--max-num-seqs", load.slots, "--max-num-batched-tokens", load.budget
    flags += (
        "--num-gpu-blocks-override",
        load.blocks,
        "--async-scheduling" if load.is_async else "--no-async-scheduling",
    )
    device = DEVICE | {"is_async": load.is_async}
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), device, *ARGUMENTS, *flags, is_recorded=True, variables=variables) as server,
    ):
        (_chat if load.clients else _send)(server, load)
        server.stop()
        _keep(server.recording, sample)


if __name__ == "__main__":
    for name in sys.argv[1:] or LOADS:
        record(LOADS[name], SAMPLES / name)
