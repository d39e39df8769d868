"""A wall clock that steps, as the engine's process and a reporter under `run` see it."""

from types import SimpleNamespace

import pytest

from otel_llm_inference.capture import front_end, wall_clock
from otel_llm_inference.recording import environment

SECOND = 10**9


@pytest.fixture
def clocks(monkeypatch):
    it = SimpleNamespace(now=1000 * SECOND, epoch=1_800_000_000 * SECOND)
    it.monotonic_ns, it.time_ns = lambda: it.now, lambda: it.now + it.epoch
    monkeypatch.setattr(wall_clock, "time", it)
    monkeypatch.setattr(front_end, "_stamps", wall_clock.Stamps())
    return it


@pytest.mark.parametrize("step", [3600, 30, -30])
def test_an_arrival_keeps_its_age_on_either_side_of_a_step(clocks, step):
    before = clocks.time_ns() / 1e9
    clocks.now, clocks.epoch = clocks.now + SECOND, clocks.epoch + step * SECOND
    after = clocks.time_ns() / 1e9
    clocks.now += SECOND
    assert [front_end.since_wall_time(each) / 1e9 for each in (before, after)] == pytest.approx([2, 1])
    clocks.now += 100 * SECOND
    assert front_end.since_wall_time(clocks.time_ns() / 1e9 - 40) / 1e9 == pytest.approx(40)


def test_every_reporter_of_a_run_keeps_to_the_clock_that_it_began_with(clocks, monkeypatch, tmp_path):
    began = clocks.epoch
    for name, value in environment.for_command("", None, tmp_path, tmp_path, 0).items():
        monkeypatch.setenv(name, value)
    early = wall_clock.WallClock()
    clocks.epoch += 3600 * SECOND
    assert [early.read(), wall_clock.WallClock().read()] == [(began, 0)] * 2
