"""The secret key of prompts' digests. A launch's engines share it, so that their caches can be compared."""

import hashlib
import os

# It does not begin like our other variables, because those are passed to Ray, which shows them.
VARIABLE = "_LLM_INFERENCE_DIGEST_KEY"


def shared() -> bytes:
    """The first process to ask makes it, and its children inherit it. It is in no file, and no reporter gets it."""
    secret = os.environ[VARIABLE] = os.environ.get(VARIABLE) or os.urandom(16).hex()
    return hashlib.blake2b(os.fsencode(secret), digest_size=16).digest()
