import os
import sys
from pathlib import Path

import pytest

# vLLM looks for its platform as it is imported.
sys.path.insert(0, str(Path(__file__).parents[2] / "support/rig"))
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="CRITICAL")
os.environ.setdefault("_LLM_INFERENCE_DIGEST_KEY", "seed")  # it chooses the windows of prompts that are sampled
pytest.register_assert_rewrite("engines.vllm.comparison")
