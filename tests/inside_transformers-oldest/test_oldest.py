"""The same tests, on the oldest supported release."""

from inside_transformers.conftest import *  # noqa: F403
from inside_transformers.test_batching import *  # noqa: F403
from inside_transformers.test_generate import *  # noqa: F403
