"""The launcher's distro and configurator: an ordinary SDK in each process, for other people's spans.

Another installed distro may be chosen in place of these, so nothing of ours depends on them.
"""

import atexit
import os
import sys
from typing import Any

from opentelemetry import _logs, metrics, trace
from opentelemetry.instrumentation.distro import BaseDistro
from opentelemetry.sdk._configuration import _OTelSDKConfigurator

from otel_llm_inference import sdk_setup
from otel_llm_inference.log import logger


class LLMInferenceDistro(BaseDistro):
    def _configure(self, **kwargs: Any) -> None:
        for variable in sdk_setup.DEFAULTS:
            os.environ[variable] = sdk_setup.setting(variable)
        if not sdk_setup.service_is_named():
            os.environ["OTEL_SERVICE_NAME"] = sdk_setup.DEFAULT_SERVICE_NAME


class LLMInferenceConfigurator(_OTelSDKConfigurator):
    def _configure(self, **kwargs: Any) -> None:
        try:
            super()._configure(**kwargs)  # type: ignore[no-untyped-call]
        except Exception as error:  # raising would stop every instrumentor
            logger.warning("The OpenTelemetry SDK could not be set up: %s", error)
        sdk_setup.quieten_exporters()
        _bound_shutdown()


def _bound_shutdown() -> None:
    providers = trace.get_tracer_provider(), metrics.get_meter_provider(), _logs.get_logger_provider()
    shutdowns = [provider.shutdown for provider in providers if hasattr(provider, "shutdown")]
    for shutdown in shutdowns:
        atexit.unregister(shutdown)
    atexit.register(sdk_setup.run_briefly, *shutdowns)

    def flush_when_child_returns() -> None:
        # A forked multiprocessing child leaves through os._exit, after its own finalisers but no atexit.
        util = sys.modules.get("multiprocessing.util")
        flush = getattr(providers[0], "force_flush", None)
        if util is not None and flush is not None:
            util.register_after_fork(
                providers[0], lambda _: util.Finalize(None, sdk_setup.run_briefly, (flush,), exitpriority=-100)
            )

    os.register_at_fork(after_in_child=flush_when_child_returns)
