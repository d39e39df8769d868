"""Shows one hook what a later release might, while the engine itself goes on as it is."""

import time
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hot import Hot

FAULTS = "missing", "other arguments", "another result"


class Unknown:
    __slots__ = ("_value",)

    def __init__(self, value):
        self._value = value


def _with_other_arguments(watch, receiver):
    def watch_them(wrapped, instance, args, kwargs):
        kept = 0 if receiver is None else 1  # the instance is no argument
        others = (*args[:kept], *map(Unknown, args[kept:])), {name: Unknown(value) for name, value in kwargs.items()}
        return watch(lambda *_, **__: wrapped(*args, **kwargs), instance, *others)

    return watch_them


def _with_another_result(watch):
    def watch_it(wrapped, instance, args, kwargs):
        return watch(lambda *given, **named: Unknown(wrapped(*given, **named)), instance, args, kwargs)._value

    return watch_it


def _misled(hook, fault, called):
    """The hook, with a `Hot` reader that is shown the fault."""

    def shown(value, kind):
        return Unknown(value) if fault == kind else value

    def before(instance, first):
        called.add(hook.name)
        if hook.reader.before is None:
            return time.monotonic_ns()
        return hook.reader.before(instance, shown(first, "other arguments"))

    def after(state, instance, first, result, error):
        hook.reader.after(state, instance, shown(first, "other arguments"), shown(result, "another result"), error)

    return replace(hook, reader=replace(hook.reader, before=before, after=hook.reader.after and after))


@contextmanager
def breaking(name=None, fault=None):
    """Yields the names of the hooks whose targets have been called."""
    wrap, watcher, called = patcher._wrap, patcher.watcher, set()

    def wrap_renamed(hook, path, *rest):
        is_renamed = hook.name == name and fault == "missing"
        if isinstance(hook.reader, Hot):
            hook = _misled(hook, fault if hook.name == name else None, called)
        return wrap(hook, f"{path}_renamed" if is_renamed else path, *rest)

    def watcher_in_between(reader, guard, parameters, only, receiver):
        if isinstance(reader, Hot):
            return watcher(reader, guard, parameters, only, receiver)

        def noting(call):
            called.add(guard.name)
            return reader(call)

        watch = watcher(noting, guard, parameters, only, receiver)
        if guard.name != name:
            return watch
        return _with_other_arguments(watch, receiver) if fault == "other arguments" else _with_another_result(watch)

    with patch.object(patcher, "_wrap", wrap_renamed), patch.object(patcher, "watcher", watcher_in_between):
        yield called
