"""A headless engine, whose API server is a program of its own without the launcher, as on another host."""

import pytest

from support import unseen_server
from support.launching import free_port

pytestmark = pytest.mark.engine


def test_a_headless_engine_is_judged_as_a_server(tmp_path):
    meeting = "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()
    (tmp_path / "head").mkdir()
    engine = unseen_server.start(tmp_path, *meeting, "--headless", "--data-parallel-size-local", 1)
    head = unseen_server.start(
        tmp_path / "head",
        *meeting,
        "--data-parallel-size-local",
        0,
        model=engine.model,
        is_recorded=False,
        launcher=False,
    )
    unseen_server.overload_and_check(engine, head, "this headless engine's API server is not seen")
