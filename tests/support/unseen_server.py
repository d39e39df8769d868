"""Overloads a vLLM whose API server is not instrumented, stops it under load, and reads the report."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor

from support.vllm_server import Server
from unit.report.reporting import data, report, section

CLIENTS, TOKENS = 5, 100  # with one slot the last waits for 8 s, well past the 5 s of a finding


def start(folder, *flags, **more):
    return Server(folder, {"step_ms": 20}, "--max-num-seqs", 1, *flags, **{"is_recorded": True} | more)


def _is_up(server):
    try:
        return urllib.request.urlopen(f"{server.url}/health", timeout=5).status == 200
    except OSError:
        return False


def overload_and_check(engine, server, words):
    try:
        server.wait_for(lambda: _is_up(server), "the server")
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda at: server.stream(f"r{at}", tokens=TOKENS), range(CLIENTS)))
        with server.post("last", {"prompt": "w7", "max_tokens": 4000, "ignore_eos": True, "stream": True}) as lines:
            next(lines)
            engine.stop()
    finally:
        engine.kill()
        server.kill()
    findings = {each["name"]: each for each in data(engine.recording)["findings"]}
    assert findings["queueing"]["severity"] == "warning"
    assert "--max-num-seqs, now 1" in findings["queueing"]["advice"]
    assert "crash" not in findings
    assert words in section(report(engine.recording).stdout, "Server")
