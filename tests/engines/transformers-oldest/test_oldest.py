"""The same tests, on the oldest supported release."""

from engines.transformers.conftest import *  # noqa: F403
from engines.transformers.test_batching import *  # noqa: F403
from engines.transformers.test_generate import *  # noqa: F403
