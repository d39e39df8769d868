"""A pytest plugin. The tests read stderr apart from stdout, which click's test runner does by itself only from 8.2."""

from functools import partialmethod

from click.testing import CliRunner, Result

if hasattr(CliRunner(), "mix_stderr"):
    CliRunner.__init__ = partialmethod(CliRunner.__init__, mix_stderr=False)
    Result.output = property(lambda result: result.stderr + result.stdout)
