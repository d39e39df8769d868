"""The launcher's distro and configurator: an ordinary SDK in each process, for other people's spans.

Another installed distro may be chosen in place of these, so nothing of ours depends on them.
"""

import os
from typing import Any

from opentelemetry.instrumentation.distro import BaseDistro

from otel_llm_inference.otel_setup import engine_errors, sdk_setup, standard_variables


class LLMInferenceDistro(BaseDistro):
    """The distro, which sets our defaults for the standard variables."""

    def _configure(self, **kwargs: Any) -> None:
        standard_variables.correct()
        for variable in sdk_setup.DEFAULTS:
            os.environ[variable] = sdk_setup.setting(variable)
        if not sdk_setup.service_is_named():
            os.environ["OTEL_SERVICE_NAME"] = sdk_setup.DEFAULT_SERVICE_NAME


class LLMInferenceConfigurator:
    """The configurator, which sets up the SDK for the program's own telemetry."""

    def configure(self, **kwargs: Any) -> None:
        sdk_setup.quieten_exporters()
        try:
            from otel_llm_inference.otel_setup import program_sdk  # the SDK reads some variables as it is imported
        except ImportError:  # an older SDK is injected ahead of ours, and raising would stop every instrumentor
            from opentelemetry.sdk._configuration import _OTelSDKConfigurator

            _OTelSDKConfigurator().configure(**kwargs)  # type: ignore[no-untyped-call]
        else:
            program_sdk.set_up(**kwargs)
        engine_errors.install()
