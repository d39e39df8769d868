"""Starts `vllm serve` on a loopback port, and chats with it. Neither side knows anything of OpenTelemetry.

People ask their questions in waves, and the server's batch has too few slots for a wave. Arguments go to `vllm serve`.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = {
    "--max-num-seqs": 2,
    "--max-model-len": 256,
    "--dtype": "float32",
    "--block-size": 32,
    "--kv-cache-memory-bytes": 1 << 28,
    "--distributed-executor-backend": "uni",
}
# On one thread, the model leaves the other cores to the API server and to whatever else the host is doing.
VARIABLES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
WAVES = (
    ["tides", "bread", "chess", "sleep", "rain", "jazz", "soap", "maps"],
    ["bees", "glass", "comets", "tea", "rust", "kites", "salt", "ice"],
    ["owls", "paper", "clocks", "rice", "wind", "coral", "steel", "fog"],
)
SECONDS_BETWEEN_WAVES, SECONDS_BETWEEN_CHATS, CHAT_TOKENS = 15, 0.1, 40


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(server, url):
    while server.poll() is None:
        try:
            urllib.request.urlopen(f"{url}/health").close()
            return
        except OSError:
            time.sleep(0.5)
    sys.exit(f"vllm serve ended with status {server.returncode}.")


def chat(url, topic, delay):
    time.sleep(delay)
    messages = [{"role": "user", "content": f"Explain {topic} in detail."}]
    body = {"messages": messages, "max_tokens": CHAT_TOKENS, "temperature": 0}
    headers = {"Content-Type": "application/json", "X-Request-Id": topic}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        answer = json.load(reply)["choices"][0]["message"]["content"]
    print(f"{topic}: {' '.join(answer.split())[:90]}", flush=True)


def main():
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [f"{name}={value}" for name, value in FLAGS.items()]
    command = ["vllm", "serve", MODEL, "--host=127.0.0.1", f"--port={port}", "--enforce-eager", *flags, *sys.argv[1:]]
    delays = {
        topic: wave * SECONDS_BETWEEN_WAVES + place * SECONDS_BETWEEN_CHATS
        for wave, topics in enumerate(WAVES)
        for place, topic in enumerate(topics)
    }
    print(f"Starting vllm serve with {MODEL} (a download of 270 MB, the first time) ...", flush=True)
    with subprocess.Popen([*command, "--uvicorn-log-level=error"], env=VARIABLES | os.environ) as server:
        try:
            wait_until_ready(server, url)
            with ThreadPoolExecutor(len(delays)) as people:
                for each in [people.submit(chat, url, topic, delay) for topic, delay in delays.items()]:
                    each.result()
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
