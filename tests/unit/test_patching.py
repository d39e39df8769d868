import asyncio
import copy
import importlib
import inspect
import logging
import operator
import pickle
import sys
import weakref

import pytest
import wrapt

from otel_llm_inference import native
from otel_llm_inference.patching import guard, patcher
from otel_llm_inference.patching.hook import Call, Hook
from otel_llm_inference.patching.hot import ById, Hot

SOURCE = """
calls = []
class Engine:
    def step(self, batch, *, fail=None):
        calls.append(batch)
        if fail:
            raise fail
        return batch
    async def step_later(self, batch, fail=None):
        return self.step(batch, fail=fail)
    @classmethod
    def build(cls, batch):
        return cls, batch
    @staticmethod
    def pad(batch):
        return batch
class Plugin(Engine):
    pass
def start(batch):
    return batch
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("toy")
    patcher.remove_all()
    sys.modules.pop("toy", None)


def in_halves(reader):
    """The same reader as a `Hot` one."""

    def before(instance, first):
        call = Call(instance, (first,), {}, {"batch": 0})
        rest = reader(call)
        return (call, rest, next(rest)) if inspect.isgenerator(rest) else None

    def after(state, instance, first, result, error):
        call, rest, _ = state
        call.result, call.error = result, error
        next(rest, None)

    return Hot(before, after)


@pytest.fixture(params=[None, "python", "extension"], ids=["wrapt", "hot", "hot in C"])
def hook(request, monkeypatch):
    monkeypatch.setattr(native, "has", lambda each: request.param == "extension" and inspect.isfunction(each))

    def apply(reader, target="toy:Engine.step", name="toy", **options):
        patcher.apply_on_import([Hook(name, target, in_halves(reader) if request.param else reader, **options)])

    return apply


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_reader_sees_arguments_and_results_until_it_is_removed(load, hook, imported_first):
    seen = []

    def reader(call):
        yield
        seen.append((call["batch"], call.result))

    if imported_first:
        load()
    hook(reader, needs=("batch",))
    engine = load().Engine()
    assert (engine.step(1), engine.step(batch=2)) == (1, 2)
    patcher.remove_all()
    engine.step(3)
    assert seen == [(1, 1), (2, 2)]


@pytest.mark.parametrize("error", [ValueError(), KeyboardInterrupt()])
def test_the_engines_exception_passes_unchanged(load, hook, error):
    def reader(call):
        yield
        raise RuntimeError("ours")

    hook(reader)
    with pytest.raises(type(error)) as caught:
        load().Engine().step(1, fail=error)
    assert caught.value is error


def test_a_hooked_method_can_be_weakly_referenced(load, hook):
    hook(lambda call: None)
    method = vars(load().Engine)["step"]
    assert weakref.ref(method)() is method


def test_a_failing_hook_warns_once_and_stops_alone(load, hook, caplog):
    attempts, others = [], []
    hook(lambda call: attempts.append(1) or 1 / 0)
    hook(others.append, name="other")
    assert [load().Engine().step(at) for at in range(9)] == load().calls == list(range(9))
    assert (len(attempts), len(others)) == (guard.FAILURES_BEFORE_STOPPING, 9)
    assert guard.states() == {"toy": "stopped", "other": "active"}
    assert len(caplog.records) == 1


def test_an_exit_raised_inside_a_reader_is_not_swallowed(load, hook):
    hook(lambda call: sys.exit(3))
    with pytest.raises(SystemExit):
        load().Engine().step(1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"target": "toy:Engine.gone"}, "no function Engine.gone"), ({"needs": ("size",)}, "no parameter size")],
)
def test_a_moved_target_is_named_and_fails_no_import(load, hook, caplog, options, cause):
    hook(print, **options)
    assert load().Engine().step(1) == 1
    assert guard.states() == {"toy": "missing"}
    assert cause in caplog.text


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_hooked_methods_can_be_copied_and_pickled(load, hook, duplicate):
    seen = []
    hook(lambda call: seen.append(call.instance))
    engine = load().Engine()
    engine.kept = engine.step
    twin = duplicate(engine)
    assert twin.kept("batch") == "batch"
    assert duplicate(load().Engine.step)(engine, "batch") == "batch"
    assert seen == [twin, engine]


def test_someone_elses_wrapper_under_ours_still_gets_the_instance(load, hook):
    theirs, ours = [], []

    def wrapper(wrapped, instance, args, kwargs):
        theirs.append((instance, args))
        return wrapped(*args, **kwargs)

    engine = load().Engine()
    wrapt.wrap_function_wrapper("toy", "Engine.step", wrapper)
    hook(lambda call: ours.append((call.instance, (call.first,))))
    assert engine.step(1) == 1
    assert theirs == ours == [(engine, (1,))]


def test_what_is_kept_about_an_object_goes_with_it(load):
    kept, engine = ById(), load().Engine()
    kept.attach(engine, "state")
    assert kept == {id(engine): "state"}
    del engine
    assert kept == {}


def test_an_awaited_hook_sees_the_outcome_and_stops_if_it_keeps_failing(load, hook):
    seen, error = [], ValueError()

    def reader(call):
        yield
        seen.append((call.result, call.error))
        raise RuntimeError("ours")

    hook(reader, "toy:Engine.step_later", awaited=True)
    engine = load().Engine()
    with pytest.raises(type(error)) as caught:
        asyncio.run(engine.step_later(0, error))
    assert caught.value is error
    assert [asyncio.run(engine.step_later(batch)) for batch in (1, 2, 3)] == [1, 2, 3]
    assert seen == [(None, error), (1, None), (2, None)]
    assert guard.states()["toy"] == "stopped"


def test_a_hook_on_an_inherited_method_pickles_and_leaves_no_trace(load, hook):
    seen, plugin = [], load().Plugin
    hook(lambda call: seen.append(call.first), "toy:Plugin.step")
    load().Engine().step("base")
    assert pickle.loads(pickle.dumps(plugin.step))(plugin(), "own") == "own"
    assert list(inspect.signature(plugin().step).parameters) == ["batch", "fail"]
    patcher.remove_all()
    assert seen == ["own"]
    assert "step" not in vars(plugin)


def test_a_hook_that_someone_has_wrapped_can_be_removed_and_applied_again(load, hook):
    seen, engine = [], load().Engine
    hook(lambda call: seen.append("first"))
    wrapt.wrap_function_wrapper(engine, "step", lambda wrapped, _, args, kwargs: wrapped(*args) + 1)
    patcher.remove_all()
    hook(lambda call: seen.append("second"))
    assert (engine().step(1), seen) == (2, ["second"])


def test_a_hooked_method_compares_as_a_plain_one(load, hook):
    hook(lambda call: None)
    toy = load()
    engine = toy.Plugin()
    assert toy.Plugin.step is toy.Engine.step is copy.copy(toy.Engine.step) is engine.step.__func__
    assert len({engine.step, engine.step, toy.Plugin().step}) == 2
    assert weakref.WeakMethod(engine.step)()(1) == 1
    assert toy.Engine.step(self=engine, batch=2) == 2


@pytest.mark.parametrize("target", ["start", "Engine.build", "Engine.pad", "Engine.step"])
def test_each_kind_of_function_is_seen_and_pickles_as_before(load, hook, target):
    seen, find = [], operator.attrgetter(target)
    arguments = (load().Engine(), 1) if target == "Engine.step" else (1,)
    function = find(load())
    before = function(*arguments), pickle.dumps(function), inspect.signature(function)
    hook(lambda call: seen.append(call.first), f"toy:{target}")
    hooked = find(load())
    assert (hooked(*arguments), pickle.dumps(hooked), inspect.signature(hooked)) == before
    assert (copy.deepcopy(hooked), seen) == (hooked, [1])
    patcher.remove_all()
    assert getattr(find(load()), "__func__", find(load())) is getattr(function, "__func__", function)


@pytest.mark.parametrize("form", [lambda reader: reader, in_halves])
def test_a_hook_for_a_subclass_leaves_its_method_inherited(load, form):
    seen, toy = [], load()
    hooks = [Hook("toy", "step", form(lambda call: seen.append(call.first)))]
    patcher.apply_to_class_of(toy.Plugin(), hooks)
    toy.Engine().step("unseen")
    hooked = toy.Engine.step
    patcher.apply_to_class_of(toy.Engine(), hooks)
    toy.Engine().step("base")
    toy.Plugin().step("own")
    assert seen == ["base", "own"]
    assert toy.Plugin.step is toy.Engine.step is hooked


def test_an_instance_given_by_keyword_reaches_a_reader(load):
    seen, engine = [], load().Engine()
    patcher.apply_on_import([Hook("toy", "toy:Engine.step", lambda call: seen.append((call.instance, call.first)))])
    load().Engine.step(self=engine, batch=1)
    assert seen == [(engine, 1)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_the_copy_of_a_hooked_object_has_its_own_method_and_no_hook(load, duplicate):
    seen, engine = [], load().Engine()
    patcher.apply_to_object(engine, [Hook("toy", "step", lambda call: seen.append(call.first))])
    twin = duplicate(engine)
    assert (engine.step(1), twin.step(2), seen) == (1, 2, [1])
    assert twin.step.__self__ is twin
    assert b"otel_llm_inference" not in pickle.dumps(engine)


def test_a_failure_does_not_quote_an_outsider(load, hook, caplog):
    def reader(call):
        raise RuntimeError(f"cannot read {call.first}")

    hook(reader)
    with caplog.at_level(logging.DEBUG, "otel_llm_inference"):
        load().Engine().step("\x1b[2J secret")
    assert [record.getMessage().count("RuntimeError: cannot read ... (raised") for record in caplog.records] == [1, 1]
    assert "[2J" not in caplog.text


@pytest.mark.parametrize("is_wrapped_already", [False, True])
def test_a_hot_function_of_a_module_is_read_as_a_method_of_its_first_argument(load, is_wrapped_already):
    toy, seen = load(), []
    toy.add = toy.start = lambda first, second, third: first + second + third
    if is_wrapped_already:
        toy.start = wrapt.FunctionWrapper(toy.add, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs))
    reader = Hot(None, lambda _, *given: seen.append(given), takes_pair=True, is_unbound=True)
    patcher.apply_on_import([Hook("toy.unbound", "toy:start", reader)])
    assert (toy.start(1, 2, third=3), seen) == (6, [(1, (2, 3), 6, None)])
    assert is_wrapped_already or pickle.loads(pickle.dumps(toy.start)) is toy.start
