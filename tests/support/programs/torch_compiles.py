"""Compiles of many kinds, with no engine. It prints what torch itself counted and logged."""

import contextlib
import copy
import json
import logging
import pickle
import re
import time

import torch
from torch._dynamo.utils import counters

backend_calls, recompile_log = [], []


class Log(logging.Handler):
    def emit(self, record):
        recompile_log.append(re.sub(r"\d{9,}", "ADDRESS", record.getMessage()))


def backend(graph, inputs, options=None):
    backend_calls.append(options)
    time.sleep((options or {}).get("seconds", 0))
    return graph.forward


def refusing_backend(graph, inputs):
    raise ValueError("no kernel for this")


def resized(batch):
    return batch.sin()


def branching(batch):
    batch = batch + 1
    if batch.sum() > 0:  # the graph breaks here
        return batch * 2
    return batch


def limited(batch):
    return batch.cos()


def limited_whole(batch):
    return batch.cosh()


def wide(tensors):
    return [tensor + 1 for tensor in tensors]


def prompted(batch, prompt):
    return batch + 1 if prompt == "first secret" else batch - 1


def prompted_otherwise(batch, value, known):
    return batch + 1 if value in known else batch - 1


def prompted_by_key(batch, table):
    return batch + len([key for key in table if table[key]])


def prompted_aloud(batch, prompt):
    print(prompt)
    return batch + 1


def prompted_by_token(batch, token):
    return batch + token


def prompted_by_tokens(batch, tokens):
    return batch + sum(tokens)


def prompted_by_lookup(batch, table, key):
    return batch + table[key]


def prompted_by_tensor(table, key):
    return table[key] + table["mask"]


def prompted_badly(batch, token):
    return batch[token]


def refusing_prompts(graph, inputs):
    raise ValueError(f"no kernel for {graph.code.strip().splitlines()[-2]}")


def nesting(batch):
    return module(batch) + in_place(batch)


def refused(batch):
    return batch.tan()


def lowered(batch):
    return batch.exp() * 2


def slow(batch):
    return batch.abs()


def flagged(batch, flag, unused):
    return batch + 1 if flag else batch - 1


def logged(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@logged
def decorated(batch):
    return batch.tanh()


def untouched(number):
    return number


torch._logging.set_logs(recompiles=True)
logging.getLogger("torch._dynamo.guards.__recompiles").addHandler(Log())
compiled = torch.compile(resized, backend=backend, dynamic=False, fullgraph=True, options={"flag": 1})
for shape, dtype in ((2, 8), torch.float), ((16, 8), torch.float), ((16, 8), torch.long), ((3, 8), torch.float):
    compiled(torch.ones(shape, dtype=dtype))
torch.compile(branching, backend=backend)(torch.ones(2))
with torch._dynamo.config.patch(recompile_limit=2):
    for size in range(2, 7):
        torch.compile(limited, backend=backend, dynamic=False)(torch.ones(size))
    refusals = 0
    for size in range(2, 6):
        try:
            torch.compile(limited_whole, backend=backend, dynamic=False, fullgraph=True)(torch.ones(size))
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            refusals += 1
for rows in 2, 3:
    torch.compile(wide, backend=backend, dynamic=False)([torch.ones(rows, 2 + at) for at in range(500)])
for prompt in "first secret", "second secret":
    torch.compile(prompted, backend=backend)(torch.ones(2), prompt)
for value, known in (
    (b"secret", ()),
    (b"other", ()),
    ("a secret", {"a secret": 1}),
    ("a secret", {}),
    ("a secret", {"a secret"}),
    ("a secret", {"more secret"}),
    (("secret", "words"), ()),
    (("other", "words"), ()),
):
    torch.compile(prompted_otherwise, backend=backend)(torch.ones(2), value, known)
for table in {"a secret": True}, {"a secret": False}, {"more secret": True}:
    torch.compile(prompted_by_key, backend=backend)(torch.ones(2), table)
for token in 71001, 71002:
    torch.compile(prompted_by_token, backend=backend, dynamic=False)(torch.ones(2), token)
    torch.compile(prompted_by_tokens, backend=backend, dynamic=False)(torch.ones(2), [5, token])
for key in "secret", 71001:
    for count in 1, 2:
        torch.compile(prompted_by_lookup, backend=backend, dynamic=False)(torch.ones(2), {key: count}, key)
for rows in 2, 3:
    table = {"secret": torch.ones(rows), "mask": torch.ones(1)}
    torch.compile(prompted_by_tensor, backend=backend, dynamic=False)(table, "secret")
with contextlib.suppress(IndexError):
    torch.compile(prompted_badly, backend=backend, dynamic=False)(torch.ones(2), 71001)
with contextlib.suppress(torch._dynamo.exc.BackendCompilerFailed):
    torch.compile(prompted_by_token, backend=refusing_prompts, dynamic=False)(torch.ones(2), 71003)
with contextlib.suppress(torch._dynamo.exc.Unsupported):
    torch.compile(prompted_aloud, backend=backend, fullgraph=True)(torch.ones(2), "a secret")
with torch._dynamo.config.patch(error_on_recompile=True), contextlib.suppress(torch._dynamo.exc.RecompileError):
    torch.compile(prompted, backend=backend)(torch.ones(2), "third secret")
try:
    torch.compile(refused, backend=refusing_backend)(torch.ones(2))
except torch._dynamo.exc.BackendCompilerFailed as error:
    failure = type(error.inner_exception).__name__
torch.compile(lowered, backend="aot_eager")(torch.ones(2))
torch.compile(slow, backend=backend, options={"seconds": 6})(torch.ones(2))
for size, flag, unused in (2, False, None), (2, True, []), (4, False, {}):
    torch.compile(flagged, backend=backend, dynamic=False)(torch.ones(size), flag, unused)
torch.compile(decorated, backend=backend)(torch.ones(2))
torch.compile(untouched, backend=backend)(1)
torch.manual_seed(0)
module = torch.compile(torch.nn.Linear(4, 2), backend="eager", fullgraph=True)
outputs = [each(torch.ones(4)).tolist() for each in (module, pickle.loads(pickle.dumps(module)), copy.deepcopy(module))]
in_place = torch.nn.Linear(4, 2)
in_place.compile(backend="eager")
outputs.append(torch.compile(nesting, backend="eager", fullgraph=True)(torch.ones(4)).tolist())
counted = {group: dict(counters[group]) for group in ("frames", "stats")}
result = {"calls": backend_calls, "log": recompile_log, "failure": failure, "outputs": outputs, "counters": counted}
print("RESULT", json.dumps(result | {"refusals": refusals}))
