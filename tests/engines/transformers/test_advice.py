"""Advice names only settings that transformers has."""

from dataclasses import fields

from transformers import ContinuousBatchingConfig

from support import advised_flags


def test_every_setting_that_we_name_is_in_its_configuration():
    assert advised_flags.of("transformers") - {each.name for each in fields(ContinuousBatchingConfig)} == set()
