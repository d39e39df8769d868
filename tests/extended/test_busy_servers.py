"""SGLang's server and `transformers serve`: a chat behind documents in every tokenizer thread, and then a freeze."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.engines import test_transformers as transformers
from e2e.engines.test_sglang_server import Server
from support.launching import Launch, free_port

pytestmark = pytest.mark.engine
DOCUMENT = "w3 w4 w5 " * 400_000  # which is refused once it has been tokenized


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4}


def wait_and_freeze(server, ask, threads):
    """Short chats go on until the documents are done, since nothing shows when those have every thread."""
    ask("alone", "w3")
    with ThreadPoolExecutor(threads) as pool:
        documents, shorts = [pool.submit(ask, f"document-{at}", DOCUMENT) for at in range(threads)], 0
        while not all(each.done() for each in documents):
            ask(f"short-{(shorts := shorts + 1)}", "w3")
    time.sleep(1)
    assert not server.telemetry.spans("stall")
    server.process.send_signal(signal.SIGSTOP)
    server.wait_for(lambda: server.telemetry.spans("stall"), "the stall")
    server.process.send_signal(signal.SIGCONT)
    server.wait_for(lambda: server.telemetry.spans("stall", {"stall.recovered": True}), "the recovery")
    server.process.terminate()
    seen = server.finish(server.process.wait(60)).telemetry
    stall = seen.span("stall", {"stall.recovered": False})
    assert (stall["stall.kind"], stall["process.pid"]) == ("server", server.process.pid)
    assert "which is stopped" in stall["code.stacktrace"]
    shorts = [each for each in seen.spans("request") if (each.get("gen_ai.response.id") or "").startswith("short")]
    worst = max(shorts, key=lambda each: each.get("request.time.tokenizer_wait") or 0)
    assert worst["request.time.tokenizer_wait"] > worst["request.tokenize_seconds"]
    assert worst["request.delayed_by.ids"][0].startswith("document-")


def test_sglang(tmp_path):
    def ask(id, text):
        server.post("/v1/chat/completions", chat(text) | {"model": "any", "rid": id}).read()

    with Server(tmp_path) as server:
        try:
            server.wait_for(lambda: "ready to roll" in server.output, "the server")
            wait_and_freeze(server, ask, threads=min(32, os.cpu_count() + 4))
        finally:
            server.own_collector.stop()


def test_transformers(tmp_path):
    def ask(id, text):
        transformers.send(port, id, **chat(text)).read()

    (made := tmp_path / "made").mkdir()
    transformers.run_program(made, "transformers", launcher=False)
    (tmp_path / "tiny").symlink_to(made / "tiny")
    port = free_port()
    command = ["transformers", "serve", "tiny", "--device", "cpu", "--host", "127.0.0.1", "--port", port]
    with Launch(tmp_path, [*command, *transformers.BATCHING], "transformers", transformers.OFFLINE) as server:
        server.wait_for(lambda: transformers.is_up(port), "the server")
        wait_and_freeze(server, ask, threads=1)
