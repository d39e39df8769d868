"""vLLM's engine core in this process, stepped by its own step function."""

from collections.abc import Iterable, Mapping
from typing import Any

import vllm
from vllm.sampling_params import StructuredOutputsParams

from otel_llm_inference.dump.replay import allowed, plan
from otel_llm_inference.dump.replay.player import Player
from otel_llm_inference.dump.state import Request

VERSION = vllm.__version__
_MAX_IDLE_TURNS = 100


class Engine:
    """A vLLM engine core that the player can step."""

    def __init__(self, player: Player, model: str, settings: dict[str, Any], is_trusted: bool) -> None:
        if not is_trusted and settings.get("load_format", "auto") == "auto":
            settings["load_format"] = "safetensors"  # the others that `auto` tries are pickles
        for name in allowed.SETTINGS["vllm"].keys() - vllm.EngineArgs.__dataclass_fields__.keys():
            settings.pop(name, None)  # the dump is of another version
        self._player = player
        self._front = vllm.LLM(model, **settings).llm_engine
        self._client = self._front.engine_core
        self._core = self._client.engine_core
        player.progress.workers_are_apart = plan.workers_are_apart(vars(self._core.vllm_config.parallel_config))
        scheduler = self._scheduler = self._core.scheduler
        self._schedule, self._update = scheduler.schedule, scheduler.update_from_output
        scheduler.schedule, scheduler.update_from_output = self._watch_schedule, self._watch_update

    def is_greedy(self, sampling: Mapping[str, Any]) -> bool:
        return bool(sampling.get("temperature") == 0)

    def add(self, request: Request, prompt: list[int], sampling: dict[str, Any]) -> None:
        given = {name: value for name, value in sampling.items() if name in vllm.SamplingParams.__struct_fields__}
        if "logit_bias" in given:
            given["logit_bias"] = {int(token): bias for token, bias in given["logit_bias"].items()}
        if "structured_outputs" in given:
            given["structured_outputs"] = StructuredOutputsParams(**given["structured_outputs"])
        inputs: dict[str, Any] = {"type": "token", "prompt_token_ids": prompt}
        if "cache_salt" in request.extras:
            inputs["cache_salt"] = str(request.extras["cache_salt"])
        # Past the front end, which would change the request's id.
        processed = self._front.input_processor.process_inputs(
            request.id,
            inputs,
            vllm.SamplingParams(**given),
            supported_tasks=self._front.get_supported_tasks(),
            priority=int(request.extras.get("priority", 0)),
        )
        self._client.add_request(processed)

    def abort(self, request: str) -> None:
        self._client.abort_requests([request])

    def has_work(self) -> bool:
        return bool(self._scheduler.has_unfinished_requests())

    def turn(self) -> None:
        self._client.get_output()

    def catch_up(self, prefixes: Iterable[tuple[str, int]]) -> None:
        scheduler, parked = self._scheduler, []
        budget = scheduler.max_num_scheduled_tokens
        for id, prefix in prefixes:
            request, idle_turns = scheduler.requests[id], 0
            prefix = min(prefix, request.num_tokens)
            while (done := request.num_computed_tokens) < prefix and idle_turns < _MAX_IDLE_TURNS:
                scheduler.max_num_scheduled_tokens = min(budget, prefix - done)
                self.turn()
                idle_turns += request.num_computed_tokens == done
            if request in scheduler.running:
                scheduler.running.remove(request)
                parked.append(request)
            while self._core.batch_queue and not self.has_work():
                self.turn()
        scheduler.max_num_scheduled_tokens = budget
        scheduler.running[:0] = [request for request in parked if not request.is_finished()]
        scheduler._idle_step = None  # or it would wait for a new request before it looked again

    def stop_scheduling(self) -> None:
        self._scheduler.has_requests = lambda: False

    def close(self) -> None:
        self._client.shutdown()

    def _watch_schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = self._schedule(*args, **kwargs)
        if lengths := output.num_scheduled_tokens:
            running = output.scheduled_cached_reqs
            prefixes = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
            prefixes |= {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
            self._player.scheduled({id: (prefixes[id], length) for id, length in lengths.items()})
        return output

    def _watch_update(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if not scheduled.num_scheduled_tokens:
            return self._update(scheduled, *args, **kwargs)
        self._player.before_output()
        results = self._update(scheduled, *args, **kwargs)
        outputs = [output for result in results.values() for output in result.outputs]
        self._player.completed({output.request_id: output.new_token_ids for output in outputs})
        return results
