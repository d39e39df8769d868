"""An overloaded vLLM whose API server we cannot see, as behind the Rust front end in its wheel."""

import pytest

from support import unseen_server
from support.launching import FORKED

pytestmark = pytest.mark.engine


def test_behind_the_rust_front_end_it_is_judged_as_a_server(tmp_path):
    server = unseen_server.start(tmp_path, variables=FORKED | {"VLLM_USE_RUST_FRONTEND": 1})
    unseen_server.overload_and_check(server, server, "the Rust front end is not seen")
