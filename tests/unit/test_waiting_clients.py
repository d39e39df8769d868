"""Which clients count as waiting for a blocking call, on real sockets of the test's own."""

import socket
import time
from contextlib import ExitStack

import pytest

from otel_llm_inference.capture.server import blocking
from otel_llm_inference.capture.server.connections import Connections
from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold

REQUEST = b"POST /generate HTTP/1.1\r\nHost: here\r\n\r\n"
TICK_SECONDS = 0.03  # the kernel times a connection in ticks of up to 10 ms


@pytest.fixture
def connect(monkeypatch):
    """Gives both ends of a connection that has sent these bytes. Other tests' servers in this process are hidden."""
    with ExitStack() as stack:
        own = [stack.enter_context(socket.create_server(("127.0.0.1", 0)))]

        def make(data, is_accepted=True):
            own.append(client := stack.enter_context(socket.create_connection(own[0].getsockname())))
            client.sendall(data)
            own.extend([stack.enter_context(own[0].accept()[0])] if is_accepted else [])
            time.sleep(TICK_SECONDS)
            return client, own[-1]

        hidden = "otel_llm_inference.capture.server.connections._descriptors"
        monkeypatch.setattr(hidden, lambda: [each.fileno() for each in own])
        yield make


def test_only_requests_without_an_answer_wait(connect):
    connect(REQUEST), connect(b""), connect(REQUEST, is_accepted=False)
    connect(REQUEST)[1].sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    unanswered, backlog = Connections().look()
    assert (len(unanswered), backlog) == (1, 1)
    assert unanswered[0] >= 2 * TICK_SECONDS * 1e9


def test_a_keep_alive_ping_is_no_request(connect):
    (client, server), connections = connect(REQUEST), Connections()
    server.sendall(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
    assert connections.look() == ([], 0)
    client.sendall(b"pong")
    time.sleep(TICK_SECONDS)
    assert connections.look() == ([], 0)


def test_a_long_poll_that_calls_pass_over_stops_counting(connect):
    connect(REQUEST)
    connections = Connections()
    assert [len(connections.look()[0]) for _ in range(5)] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(("is_server", "is_beside_another", "clients"), [(1, 0, [2]), (0, 0, []), (1, 1, [])])
def test_only_a_servers_call_that_runs_alone_is_recorded(connect, monkeypatch, is_server, is_beside_another, clients):
    recorded = []
    monkeypatch.setattr(blocking.launch, "record", recorded.append)
    monkeypatch.setattr(blocking, "_process", blocking._Process())
    monkeypatch.setattr(blocking, "_SERVERS", frozenset({"_pytest" if is_server else "no server"}))
    calls = [blocking.watch(lambda: ENGINE) for _ in range(1 + is_beside_another)]
    for call in calls:
        next(call)
    connect(REQUEST), connect(REQUEST), connect(REQUEST)
    next(calls[0], None)
    assert [each.clients for each in recorded] == clients


@pytest.mark.parametrize(("rest", "waited"), [(0.01, 2), (5, 0)])
def test_clients_waited_for_the_engine_only_if_its_next_call_follows_at_once(rest, waited):
    (fold := Fold()).feed(events.ClientsLeftWaiting(ENGINE, 2, 2 * 10**9, 10**9, "answer (app.py:1)"))
    fold.wait(rest)
    for request in "next", "later":
        fold.arrive(request)
        fold.step(1, joined=[request])
        fold.feed(events.RequestFinished(ENGINE, request, "length", 1, 10))
    assert sum(each.value for each in fold.read().points("request.waste_time")) == waited
