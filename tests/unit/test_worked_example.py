"""The request that docs/internals/attribution.md works through gets the figures that the page gives."""

import re

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE
from support.launching import CHECKOUT
from support.paced import Paced

PAGE = (CHECKOUT / "docs/internals/attribution.md").read_text()


@pytest.fixture(scope="module")
def chat():
    engine = Paced()
    engine.feed(events.LimitsDescribed(ENGINE, batch_slots=2, token_budget=8192))
    engine.join("a")
    engine.join("b")
    engine.run(prefills={"a": 10, "b": 10})
    engine.run(20)
    engine.feed(events.RequestReceived(ENGINE, "chat", "chat", engine.now, None))
    engine.feed(events.RequestQueued(ENGINE, "chat", "text_completion", 400, None))
    engine.run(5)
    engine.leave("b")
    engine.admit("chat")
    engine.run(seconds=0.06, prefills={"chat": 400})
    engine.run(10)
    engine.leave("a")
    engine.join("summary", 4000)
    engine.run(seconds=0.32, prefills={"summary": 4000})
    engine.run(4)
    return engine.result().span("request", {"request.id": "chat"})


def test_its_parts(chat):
    stated = {part: int(ms) for part, ms in re.findall(r"(?m)^\| `([\w.]+)` \| (\d+) ms \|", PAGE)}
    assert {part: round(chat[f"request.time.{part}"] * 1000) for part in stated} == stated
    assert sum(stated.values()) == pytest.approx(chat.seconds * 1000)


def test_its_culprits(chat):
    found = zip(*(chat[f"request.delayed_by.{each}"] for each in ("ids", "parts", "seconds")), strict=True)
    stated = re.findall(r"(?m)^\| `(\w+)` \| `([\w.]+)` \| (\d+) ms \|", PAGE)
    assert [(id, part, str(round(seconds * 1000))) for id, part, seconds in found] == stated


def test_its_explanation(chat):
    assert chat["request.explanation"] in " ".join(PAGE.split())
