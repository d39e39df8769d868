import signal

import pytest

pytest.register_assert_rewrite("support")
# A background job ignores SIGINT, and so would every program that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
