"""The engines that feed the stack in its test, and the order in which they run.

Real vLLM runs twice: on the rig, and for buckets with the stand-in Gaudi worker.
A scripted engine supplies what needs a GPU, V0 or a fault.
"""

import json
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import yaml

from e2e.stack.servers import Stack, program
from support.launching import CHECKOUT, PROGRAMS, Launch, wait_until

HERE = Path(__file__).parent
REQUESTS = ["plain", 'quote"back\\slash', "a&tag=b:c#d e+f%20", "${__from}{{x}}<b>", "ünï/çödé", "limit", "again"]
SERVERS = "prometheus", "prometheus-2", "victoria-metrics"
ODD_MODEL = "org/tiny-1.5b+lora (v2)"
ORDINARY = 200
_FLEET = yaml.safe_load((CHECKOUT / "collector-config/fleet.yaml").read_text())
DECISION_SECONDS = int(_FLEET["processors"]["tail_sampling"]["decision_wait"].removesuffix("s"))
ID = "llm_inference_request_id"
USAGE = "llm_inference_kv_cache_request_usage"


class Engines:
    def __init__(self, folders, cleanup):
        self._folders, self._cleanup = folders, cleanup

    def start(self, collector, service, instance, *command, environment=None, grpc=False, held=False, **more):
        folder = self._folders.mktemp(service)
        if not held:
            (folder / "go-on").touch()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url(4317 if grpc else 4318),
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if grpc else None,
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
            "OTEL_SERVICE_NAME": service,
            "OTEL_RESOURCE_ATTRIBUTES": instance and f"service.instance.id={instance}",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            **more,
        }
        return self._cleanup.enter_context(Launch(folder, ["python", *command], environment, variables))

    def scripted(self, collector, service, instance, model="tiny", holder="holder", ordinary=0, **options):
        return self.start(collector, service, instance, HERE / "scripted_events.py", model, holder, ordinary, **options)

    def crash(self, collector):
        script = HERE / "scripted_crash.py"
        self.start(collector, "doomed", "doomed", script, OTEL_LLM_INFERENCE_STALL_SECONDS="1").finish(-signal.SIGKILL)


def start(*servers):
    for server in servers:
        server.start()
    for server in servers:
        server.wait()


def go_on(*launches):
    for launch in launches:
        (launch.folder / "go-on").touch()
    for launch in launches:
        launch.finish()


def exported_after(stack, service, moment):
    """A time by which each of the service's engines has exported, after the moment."""

    def check():
        latest = stack.value(f'min(timestamp(llm_inference_kv_cache_limit{{service_name="{service}"}}))')
        return latest if latest and latest > moment else None

    return wait_until(check, f"an export of {service}", 120)


@contextmanager
def played(tmp_path_factory):
    """Yields the servers, still running, and what the engines themselves said."""
    for name in "collector", "jaeger", *SERVERS:
        program(name)
    stack, began = Stack(tmp_path_factory.mktemp("stack")), time.time()
    with ExitStack() as cleanup:
        for server in stack.servers:
            cleanup.callback(server.remove_data)
            cleanup.callback(server.stop)
        engines = Engines(tmp_path_factory, cleanup)

        # An engine lives and ends while Prometheus and Jaeger are down, and then the Collector goes down too.
        start(stack.collector, *stack.others)
        engines.scripted(stack.collector, "restarted", "fixed", holder="first-life").finish()
        stack.collector.stop()
        healthy_when_down = stack.collector.is_healthy()
        start(stack.jaeger, stack.prometheus, stack.collector, stack.gateway)

        engines.start(stack.gateway, "stuck", "stuck", HERE / "scripted_stall.py", "well").finish()
        undecided_until = time.time() + DECISION_SECONDS + 3
        engines.crash(stack.gateway)
        overfill = CHECKOUT / "examples/gaudi_padding/overfill.py"
        gaudi = engines.start(stack.collector, "gaudi", None, overfill, ".", environment="vllm").finish()

        workload = PROGRAMS / "vllm_stack.py", ".", json.dumps(REQUESTS)
        vllm = engines.start(stack.collector, "shared", None, *workload, environment="vllm", held=True)
        engines.scripted(stack.collector, "restarted", "fixed", holder="second-life").finish()
        vllm.wait_for(lambda: "RESULT" in vllm.output, "vLLM to halt")
        halted = vllm.result
        # The same service, model and request id as the real engine's.
        twin_request = max(halted["held"], key=halted["held"].get)
        twin = engines.scripted(stack.collector, "shared", "twin", "rig", twin_request, held=True)
        # The gateway keeps a holder's trace only by chance, so its tenant is one that also has a trace that is kept.
        fleet = engines.scripted(stack.gateway, "fleet", "far", ODD_MODEL, "swapped-2", ORDINARY, grpc=True, held=True)
        time.sleep(max(0, undecided_until - time.time()))
        engines.start(stack.gateway, "stuck", "stuck", HERE / "scripted_stall.py", "stuck").finish()
        for instance in "twin", "far":
            wait_until(lambda at=instance: stack.samples(f'{USAGE}{{instance="{at}"}} > 0'), "holdings", 120)
        moment = exported_after(stack, "shared", max(halted["time"] + 2, time.time()))
        go_on(vllm, twin, fleet)

        [instance] = set(stack.api("label/instance/values", **{"match[]": '{service_name="shared"}'})) - {"twin"}
        finished = 'sum(last_over_time(gen_ai_server_request_duration_seconds_count{service_name=~"shared|fleet"}[1h]))'
        counted = len(REQUESTS) + 4 + 4 + ORDINARY // 2  # the others are prefill halves
        for asked in map(stack.asking, SERVERS):
            wait_until(lambda at=asked: at.value(finished) == counted, "the last exports", 120)
        traced = len(REQUESTS) + 4 + 2
        wait_until(lambda: len(stack.traces("shared", operation="llm_inference.request")) == traced, "spans", 120)
        yield SimpleNamespace(
            stack=stack,
            span={"start": began, "end": time.time()},
            moment=moment,
            halted=halted,
            outputs=vllm.result,
            truth=vllm.truth(),
            gaudi_truth=gaudi.truth(),
            instance=instance,
            twin_request=twin_request,
            healthy_when_down=healthy_when_down,
        )
