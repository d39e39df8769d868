"""The values of `--slo`, which several commands take."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from otel_llm_inference.log import printable

if TYPE_CHECKING:
    from otel_llm_inference.report.analysis.objectives import Objective


def objectives_of(values: Iterable[str]) -> "list[Objective]":
    from otel_llm_inference.report.analysis import objectives

    try:
        return [objectives.parse(each) for value in values for each in value.split(",")]
    except ValueError as error:
        raise click.BadParameter(printable(str(error)), param_hint="--slo") from None
