"""Samples of prompts: what they let the reporter find, what they keep secret, and how few they are."""

import os
import subprocess
import sys
from array import array
from random import Random

import pytest

from otel_llm_inference import native, redaction
from otel_llm_inference.capture.scheduler import digests, samples
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.launch import digest_key, reporter_process
from otel_llm_inference.state.kv_cache.prefixes import repeats
from otel_llm_inference.state.kv_cache.prefixes.repeats import Prompt, Repeats

BLOCK = 16


def words(seed, count):
    return Random(seed).choices(range(100_000), k=count)


@pytest.fixture(params=range(5))
def tables(request, monkeypatch):
    """Each launch has other tables, and so samples other windows."""
    monkeypatch.setattr(samples, "TABLES", Random(request.param).randbytes(768))


def prompt(tokens, id="earlier"):
    return Prompt(id, len(tokens), array("q", digests.of_tokens(tokens, BLOCK)), samples.of_prompt(tokens))


def divergence(earlier, later, seen_tokens=0):
    known = Repeats(BLOCK)
    known.remember(prompt(earlier))
    return known.divergence(prompt(later, "later"), seen_tokens)


@pytest.mark.skipif(native.extension is None, reason="there is no extension")
@pytest.mark.parametrize("code", "iq")
@pytest.mark.parametrize("first", [0, 50, 4090, 10**6])
def test_the_extension_samples_as_python_does(code, first, tables):
    texts = [words(count, count) for count in (0, 31, 78, 79, 80, 700, 9000)]
    for tokens in *texts, [7] * 5000, [*range(500)], words(1, 10) * 600:
        arguments = array(code, tokens), first, digests.KEY, samples.TABLES
        assert native.extension.sample_windows(*arguments) == samples.sample_windows(*arguments)


def test_processes_agree_only_if_they_have_inherited_one_key():
    program = "from otel_llm_inference.capture.scheduler import digests as d, samples as s\n"
    program += "print(*d.of_hashes([b'block']), *d.of_tokens([1, 2], 2), *s.of_prompt([*range(0, 900, 3)]))"
    ours = [*digests.of_hashes([b"block"]), *digests.of_tokens([1, 2], 2), *samples.of_prompt([*range(0, 900, 3)])]

    def theirs(variables):
        found = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, check=True)
        return [*map(int, found.stdout.split())]

    assert theirs(os.environ) == theirs(os.environ | {native.OFF_VARIABLE: "1"}) == ours
    assert set(ours).isdisjoint(theirs({name: it for name, it in os.environ.items() if name != digest_key.VARIABLE}))


def test_an_error_that_quotes_the_environment_loses_the_key():
    secret = os.environ[digest_key.VARIABLE]
    assert redaction.redacted(f"cannot start with {secret}") == f"cannot start with {redaction.HIDDEN}"


def test_a_reporter_process_does_not_inherit_the_key(tmp_path, monkeypatch):
    program = "import os, sys; open(sys.argv[1] + '/names', 'w').write(' '.join(os.environ))"
    monkeypatch.setattr(reporter_process, "_PROGRAM", program)
    Heartbeat.create(tmp_path)
    reporter_process.ReporterProcess(tmp_path).start()
    assert os.environ.keys() - set((tmp_path / "names").read_text().split()) == {digest_key.VARIABLE}


def test_a_long_prompt_has_few_samples(tables):
    assert len(samples.of_prompt(words(0, 128_000))) < 128_000 / BLOCK / 10
    assert len(samples.of_prompt([7] * 128_000)) < 128_000 / 60


@pytest.mark.parametrize(("at", "length"), [(0, 1000), (40, 1000), (700, 3000), (40, 50_000), (9000, 40_000)])
@pytest.mark.parametrize(("before", "after"), [(4, 4), (3, 25), (60, 0)])
def test_a_repeat_is_found_after_a_difference_of_any_length(at, length, before, after, tables):
    text = words(0, length)
    found = divergence(text[:at] + words(1, before) + text[at:], text[:at] + words(2, after) + text[at:] + words(3, 99))
    assert (found.request, found.at) == ("earlier", at // BLOCK * BLOCK)
    assert found.hits == pytest.approx(length, rel=0.08)


def test_a_repeat_is_found_after_several_fields_or_a_dropped_turn_and_in_text_that_repeats_itself(tables):
    text = words(0, 3000)

    def filled(seed):
        return text[:20] + words(seed, 3) + text[20:300] + words(seed, seed) + text[300:]

    assert divergence(filled(5), filled(9)).hits == pytest.approx(3000, rel=0.05)
    assert divergence(text, text[:200] + text[500:]).hits == pytest.approx(2700, rel=0.05)
    assert divergence(words(1, 4) + text[:10] * 200, words(2, 7) + text[:10] * 200).hits == pytest.approx(
        2000, rel=0.05
    )


@pytest.mark.parametrize("system", [0, 300, 9000])
@pytest.mark.parametrize(("own", "shared"), [(10, 90), (200, 400), (2000, 2000)])
def test_a_short_or_late_repeat_is_no_divergence(system, own, shared, tables):
    earlier, later = (words(0, system) + words(seed, own) + words(3, shared) for seed in (1, 2))
    assert divergence(earlier, later) is None


def test_neither_is_a_prompt_that_goes_on_or_that_the_cache_has_not_seen_computed(tables):
    text = words(0, 2000)
    assert [divergence(text, later) for later in (text, text[:900], text + text)] == [None] * 3


def test_the_oldest_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(repeats, "GENERATION_BYTES", 50_000)
    known = Repeats(BLOCK)
    for seed in range(100):
        known.remember(prompt([1, *words(seed, 1000)], str(seed)))
    found = [seed for seed in range(100) if known.divergence(prompt([2, *words(seed, 1000)]), 0)]
    assert found == [*range(found[0], 100)]
    assert 10 < len(found) < 35
