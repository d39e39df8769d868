"""Instruments from code, after vLLM is imported, with the program's own providers and all in one process."""

import json
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from rig_engine import ARGUMENTS, model_with_tokenizer
from vllm import LLM, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

from otel_llm_inference import LLMInferenceInstrumentor, LLMInferenceMetricProducer

resource = Resource({"service.name": "from-code"})
tracers = TracerProvider(resource=resource)
tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
reader = PeriodicExportingMetricReader(OTLPMetricExporter(), metric_producers=[LLMInferenceMetricProducer()])
original_schedule = Scheduler.schedule
LLMInferenceInstrumentor().instrument(tracer_provider=tracers, meter_provider=MeterProvider([reader], resource))
llm = LLM(**ARGUMENTS | model_with_tokenizer(sys.argv[1]), additional_config={"truth": sys.argv[1]})


def generate(words, **options):
    [answer] = llm.generate("w7 " * words, SamplingParams(**{"max_tokens": 5, **options}), use_tqdm=False)
    lengths = [len(output.token_ids) for output in answer.outputs]
    return {"id": answer.request_id, "lengths": lengths, "cached": answer.num_cached_tokens}


answers = {"alone": generate(70)}
with tracers.get_tracer("app").start_as_current_span("caller"):
    answers["pair"] = generate(100, n=2)
with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=True))):
    answers["unsampled"] = generate(9)
answers["stopped"] = generate(10, max_tokens=50, stop="w20")
[chat] = llm.chat([{"role": "user", "content": "w7 w8"}], SamplingParams(max_tokens=2), use_tqdm=False)
answers["chat"] = {"id": chat.request_id}
llm.collective_rpc("save_truth")
steps = len(json.loads(Path(sys.argv[1], "truth-0.json").read_text())["batches"])
LLMInferenceInstrumentor().uninstrument()
generate(11)
print("RESULT", json.dumps({"answers": answers, "steps": steps, "restored": Scheduler.schedule is original_schedule}))
