"""The compact set by which duplicate spans are told."""

from random import Random

from otel_llm_inference.report.model.identities import Identities


def test_it_agrees_with_a_set():
    chance, compact, plain = Random(0), Identities(), set()
    for each in chance.choices([chance.randrange(-(1 << 63), 1 << 63) for _ in range(9000)], k=30_000):
        assert compact.add(each) == (each not in plain)
        plain.add(each)
    assert len(compact) == len(plain)
