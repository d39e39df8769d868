"""Engine identities, which are lent and handed back.

A program may make a manager, or call `generate()`, for every batch. A new engine for each would be new
series without end, so each takes the first free lane of its kind, and step numbers go on from there.
"""

import itertools
import os
import sys
import threading
from collections.abc import Hashable
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.capture.worker.buckets import Buckets
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.journal.events import EngineSeen
from otel_llm_inference.schema import attr

MAX_MODELS = 32


class Lane:
    """Room for one running batch. Given a sibling, it is part of that one's engine and shares its numbers."""

    def __init__(self, key: str, model: str, sibling: "Lane | None") -> None:
        self.key = key
        self.instance: str = sibling.instance if sibling else key
        self.step_numbers: itertools.count[int] = sibling.step_numbers if sibling else itertools.count(1)
        self.call_numbers: itertools.count[int] = sibling.call_numbers if sibling else itertools.count()
        self.is_lent = False
        self.recorder = SchedulerRecorder(key)
        self.steps = WorkerSteps(key, 0)
        self.buckets = {family: Buckets(family, ("tokens", "kv_read")) for family in ("varlen", "decode")}
        self.to_host = self.to_device = 0
        version = str(sys.modules["transformers"].__version__)
        self.seen = EngineSeen(key, self.instance, "transformers", version, model)

    def hand_back(self) -> None:
        self.is_lent = False


_lanes: dict[tuple[str, Hashable], list[Lane]] = {}
_models: set[str] = set()
_lock = threading.RLock()  # a finaliser can run at any point
_agreed_key: str | None = None
served_key: str | None = None  # in a server's model process: the engine whose requests the front end announces


def serve_as(key: str) -> None:
    """The next engine of this process takes the key by which its front end knows it."""
    global _agreed_key, served_key
    _agreed_key = served_key = key


def borrow(model: Any, kind: Hashable, as_one_engine: bool) -> Lane:
    global _agreed_key
    # A manager's model comes as a weak proxy, which `type` does not see through.
    name = str(getattr(model.config, "name_or_path", "") or model.__class__.__name__)
    with _lock:
        if len(_models) < MAX_MODELS:
            _models.add(name)
        name = name if name in _models else attr.OTHER
        lanes = _lanes.setdefault((name, kind), [])
        lane = next((each for each in lanes if not each.is_lent), None)
        if lane is None:
            key, _agreed_key = _agreed_key or os.urandom(8).hex(), None
            lanes.append(lane := Lane(key, name, lanes[0] if lanes and as_one_engine else None))
        lane.is_lent = True
    launch.describe(lane.seen)
    return lane


def key_of(model: str) -> str | None:
    """The engine of this process that runs the model."""
    with _lock:
        return next((lanes[0].key for (name, _), lanes in _lanes.items() if name == model and lanes), None)


def forget() -> None:
    global _lock, _agreed_key, served_key
    _lanes.clear()
    _models.clear()
    _lock, _agreed_key, served_key = threading.RLock(), None, None


os.register_at_fork(after_in_child=forget)
