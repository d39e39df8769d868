"""Credentials, prompts and token ids stay out of names and error messages."""

import re
import sys
from pathlib import PurePosixPath

import pytest

from otel_llm_inference.capture import startup
from otel_llm_inference.ids import new_trace
from otel_llm_inference.journal import events
from otel_llm_inference.patching import errors
from otel_llm_inference.redaction import redacted, redacted_name

SIGNED = "https://me:hunter2@store/model?X-Amz-Signature=hunter2&Expires=1"
INDUCTORS = {"__name__": "torch._inductor.runtime.compile_tasks.c7x"}


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (SIGNED, "https://***@store/model?***"),
        (str(PurePosixPath(SIGNED)), "https:/***@store/model?***"),
        ("s3://AKID:hunter2/with+slash@bucket/model", "s3://***@bucket/model"),
        ("redis://:hun?ter@2@cache:6379/0", "redis://***@cache:6379/0"),
        ("https://hunter2@git/model@main", "https://***@git/model@main"),
        ("https://store?mail=me@home&sig=hunter2", "https://store?***"),
        ("https://store/model#access_token=hunter2", "https://store/model#***"),
    ],
)
def test_a_name_loses_its_password_and_signature(name, shown):
    assert redacted_name(name) == shown


@pytest.mark.parametrize(
    "name", ["org/model@main", "hf://org/model@main", "oci://host:5000/model@sha256:ab", "/models/c#", "llama3:8b"]
)
def test_a_name_with_no_credential_stays(name):
    assert redacted_name(name) == name


def test_every_engines_model_and_settings_are_redacted_before_they_are_recorded():
    seen = events.EngineSeen("engine", "engine", "toy", "1", SIGNED)
    described = events.EngineDescribed("engine", "settings", {"connector": SIGNED, "seed": 3})
    assert seen.model == described.values["connector"] == "https://***@store/model?***"
    assert described.values["seed"] == 3


@pytest.mark.parametrize(
    "message",
    [
        f"cannot read {SIGNED} today",
        "Max retries exceeded with url: /model?sig=hunter2 (Caused by a timeout)",
        "401 for Bearer hunter2",
        "headers={'Authorization': 'Basic hunter2', 'Accept': '*/*'}",
        "[(b'authorization', b'Token hunter2')]",
        "Cookie: a=1; session=hunter2",
        'bad config {"aws_secret_access_key": "hunter2 and more"}',
        "EngineArgs(hf_token='hunter2', seed=0)",
        "AccountKey=hunter2;Endpoint=x",
        "x-api-key: hunter2",
        "Invalid user token hf_hunter2hunter2hunter2",
        "nonnumeric port 'hunter2@store' in https://me:hunter2@store",
    ],
)
def test_a_message_loses_its_credentials(message):
    assert "hunter2" not in redacted(message)
    assert redacted(message)[:3] == message[:3]


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ({"HF_TOKEN": "hunter2"}, []),
        ({"HTTPS_PROXY": "http://me:hunter2@proxy"}, []),
        ({}, ["--api-key", "hunter2"]),
        ({}, ["--hf-token=hunter2"]),
        ({}, ["https://me:hunter2@store/model?a=b"]),
    ],
)
def test_the_processs_own_credentials_are_found_without_a_label(monkeypatch, variables, flags):
    monkeypatch.setattr(sys, "argv", ["serve", 8000, *flags])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redacted("'hunter2' was refused") == "'***' was refused"


def test_a_message_with_no_credential_stays(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")
    monkeypatch.setattr(sys, "argv", ["serve", "--max-num-batched-tokens", "8192", "--tokenizer", "org/words"])
    message = "max_num_batched_tokens=8192 is too small for org/words. Missing key: lm_head. Is eager true? It is."
    assert redacted(message) == message


def too_long(prompt):
    raise ValueError(f"too long: {prompt}, so it is refused\n{prompt}")


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (too_long, "too long: ..., so it is refused "),
        (int, ""),
        (lambda prompt: {}[prompt], ""),
        (lambda prompt: getattr(sys, prompt), ""),
        (lambda prompt: exec(f"raise ValueError({prompt!r})"), ""),
        (lambda prompt: ({}[int(prompt[-4:])], "4111"), ""),
        (lambda prompt: exec(compile(f"raise ValueError({prompt!r})", "/tmp/generated.py", "exec"), INDUCTORS), ""),
        (lambda prompt: {}["block_ids"], "'block_ids' "),
        (lambda prompt: prompt.block_ids, "str has no attribute block_ids "),
    ],
)
def test_only_the_words_that_are_in_the_code_stay(function, said):
    message = errors.message_without_values(raised(function, "my card is 4111"))
    assert re.fullmatch(re.escape(said) + r"\(raised at \S+:\d+\)", message)


@pytest.mark.parametrize(
    ("is_starting", "has_only_dummy_inputs", "stage", "is_whole"),
    [(True, True, "warmup", True), (True, True, "serving", False), (True, False, "warmup", False)]
    + [(False, True, stage, False) for stage in ("warmup", "unknown")],
)
def test_a_message_is_whole_only_before_any_request(monkeypatch, is_starting, has_only_dummy_inputs, stage, is_whole):
    monkeypatch.setattr(startup, "_root", new_trace() if is_starting else None)
    monkeypatch.setattr(startup, "_has_only_dummy_inputs", has_only_dummy_inputs)
    kind, message = startup.describe_error(raised(too_long, "71001 Bearer hunter2"), stage)
    assert (kind, "71001" in message, "hunter2" in message) == ("ValueError", is_whole, False)


def test_a_prompt_that_is_written_in_the_calling_script_is_left_out():
    def refuse(prompt):
        raise ValueError(f"too long: {prompt}")

    script = compile("refuse('my card is 4111')", "/app/script.py", "exec")
    message = errors.message_without_values(
        raised(lambda _: exec(script, {"__name__": "__main__", "refuse": refuse}), "")
    )
    assert message.startswith("too long: ... (raised at")
