"""When the history writes the requests that wait for it."""

from otel_llm_inference.reporter.otel import history
from otel_llm_inference.store import segment
from support.launching import wait_until
from unit.store.keeping import Keeper


def test_a_large_backlog_is_written_at_once_even_while_the_fold_is_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "INTERVAL_SECONDS", 3600)
    monkeypatch.setattr(history, "EARLY_WRITE_SPANS", 3)
    keeper = Keeper(tmp_path)
    keeper.history.is_held_back = True
    keeper.history.start()
    keeper.serve("a", "b", "c")
    assert keeper.history.unwritten == 3
    keeper.serve("d")
    wait_until(lambda: not keeper.history.unwritten, "the history's write")
    assert keeper.history.written_at
    keeper.end()


def test_a_launch_is_in_the_history_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "INTERVAL_SECONDS", 3600)
    (keeper := Keeper(tmp_path)).history.start()
    wait_until(lambda: keeper.history.written_at, "the first write")
    assert [len(segment.places(path)) for path in tmp_path.rglob("*.sqlite")] == [1]
    keeper.end()
