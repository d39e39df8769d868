"""Start-ups that fail in each of vLLM's processes, and then one whose model hub is slow. The hub is a stand-in."""

import http.server
import json
import os
import threading
import time
from pathlib import Path

from rig_engine import ARGUMENTS, MODEL

HUB_SECONDS, COMMIT = 0.6, "a" * 40
FAILING = [
    {"max_model_len": 10**9},
    {"additional_config": {"memory": 1 << 17}},
    {"additional_config": {"load_fault": "raise"}, "distributed_executor_backend": "mp", "tensor_parallel_size": 2},
    {"additional_config": {"load_fault": "kill"}},
]
delays = []


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(HUB_SECONDS)
        delays.append(HUB_SECONDS)
        path, config = self.path.partition("?")[0], Path(MODEL, "config.json").read_bytes()
        listing = [{"type": "file", "path": "config.json", "size": len(config), "oid": "0"}]
        about = {"id": "org/rig", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
        body = config if "/resolve/" in path else json.dumps(listing if "/tree/" in path else about).encode()
        is_missing = "/resolve/" in path and not path.endswith("/config.json")
        self.send_response(404 if is_missing else 200)
        headers = {"X-Repo-Commit": COMMIT, "ETag": "0", "Content-Length": len(body)}
        for header in (headers | ({"X-Error-Code": "EntryNotFound"} if is_missing else {})).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


if __name__ == "__main__":
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(Path("hub").absolute())}
    from vllm import LLM

    raised = []
    for arguments in FAILING:
        try:
            LLM(**ARGUMENTS | arguments)
        except Exception as error:
            raised.append([type(error).__name__, str(error)])
    LLM(**ARGUMENTS | {"model": "org/rig"})
    print("RESULT", json.dumps({"raised": raised, "hub_seconds": sum(delays)}))
