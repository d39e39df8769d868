"""Small web servers round a blocking function, as people write them, and clients that time their answers."""

import http.client
import http.server
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager


@contextmanager
def with_fastapi(answer):
    """Yields the port. `/loop` calls the function on the event loop, and `/lock` on a thread, under a lock."""
    import uvicorn
    from fastapi import FastAPI

    application, lock = FastAPI(), threading.Lock()

    @application.post("/loop")
    async def on_the_loop():
        return answer()

    @application.post("/lock")
    def under_a_lock():
        with lock:
            return answer()

    server = uvicorn.Server(uvicorn.Config(application, log_level="warning", timeout_keep_alive=600))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def with_one_thread(answer):
    """Yields the port of a server that accepts a connection only when it has answered the last."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            answer()
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port))


def post(connection, path):
    began = time.monotonic()
    connection.request("POST", path)
    with connection.getresponse() as response:
        assert response.status == 200, response.read()
        response.read()
    return time.monotonic() - began


def load(port, path, clients, each):
    """Every client sends its next request when it has its answer. Returns the seconds that they all waited."""

    def client(_):
        with connect(port) as connection:
            return sum(post(connection, path) for _ in range(each))

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients)))
