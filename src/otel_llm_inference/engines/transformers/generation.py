"""One `generate()` call: a batch that keeps its members from its first step to its last."""

import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import startup
from otel_llm_inference.engines.transformers import cache_bytes, lanes, sequences
from otel_llm_inference.engines.transformers.callers import Caller
from otel_llm_inference.engines.transformers.lanes import Lane
from otel_llm_inference.journal.events import CacheBytesChanged, RequestAnswered, RequestMeasured, TokensRepeated
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Call

MEASURE_NANOSECONDS = 250_000_000
_ABORTS = ("_GenerationCancelled", "KeyboardInterrupt")
_cache_guard, _rows_guard = guard("transformers.generate.kv_cache"), guard("transformers.generate.sequences")


def borrow_lane(model: Any) -> Lane:
    return lanes.borrow(model, "generate", as_one_engine=True)


def _prompt(model: Any, input_ids: Any, config: Any, arguments: Mapping[str, Any]) -> tuple[int, Any]:
    """The padded prompts' length, and their mask unless the engine has found it to be all ones."""
    mask = arguments.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        return mask.shape[1], mask
    if model.config.is_encoder_decoder:
        return arguments["encoder_outputs"][0].shape[1], None
    embeddings = arguments.get("inputs_embeds")
    given = input_ids.shape[1] if embeddings is None else embeddings.shape[1]
    return max(given, getattr(config, "_mask_length", 0)), None


class Generation:
    """The requests and steps of one call. It begins with `encode`, if an encoder runs first, or else with `decode`."""

    def __init__(self, model: Any, caller: Caller) -> None:
        self.model, self._caller = model, caller
        self.criteria: Any = None
        self._cache: Any = None
        self._device_type = model.device.type
        self._bytes: tuple[int, int | None] | None = None
        self._measure_due = 0
        self._verdicts: list[Any] = []
        self._stops = sequences.Stops()
        self._stopped: list[str] = []  # before the open step
        self._token_times: list[int] = []
        self._has_sampled = False
        self._awaited = 0
        self._repeated_tokens = 0
        self.passes = 0
        self._step: tuple[Call, Iterator[None]] | None = None
        self._requests: list[str] = []
        self._lane = borrow_lane(model)

    @property
    def is_decoding(self) -> bool:
        return self.criteria is not None

    @property
    def engine_of_lone_prompt(self) -> str | None:
        """None for a batch, and under `transformers serve`, whose queue is seen."""
        return self._lane.key if len(self._requests) == 1 and self._caller.announced_as is None else None

    def encode(self, prompts: int, tokens: int, sequences_each: int, max_tokens: int | None) -> None:
        """The encoder's pass is a step of prefill that gives no output. Audio and images are no tokens."""
        self._announce(prompts * sequences_each, max_tokens)
        self._begin_step(0, tokens, tokens * prompts, 0, time.monotonic_ns())

    def decode(self, call: Call, has_beams: bool) -> None:
        input_ids, config = call["input_ids"], call["generation_config"]
        self._config, self._latest = config, input_ids
        self._rows, self._start = input_ids.shape[:2]
        self._beams = config.num_beams if has_beams else None
        self._width, self._mask = _prompt(self.model, input_ids, config, call.kwargs)
        self._max_tokens = config.max_length - self._start
        self._cache, self.criteria = cache_bytes.find(call.kwargs), call["stopping_criteria"]
        if not self._requests:
            count = self._rows // self._beams * config.num_return_sequences if self._beams else self._rows
            self._announce(count, self._max_tokens)

    def _announce(self, count: int, max_tokens: int | None) -> None:
        caller, lane, recorder = self._caller, self._lane, self._lane.recorder
        startup.ready_since_loading(lane.key)
        number = next(lane.call_numbers)
        requests = self._requests = [f"gen_{number}_{row}" for row in range(count)]
        if caller.announced_as is not None:
            requests[0] = caller.announced_as
        for request in requests:
            if request != caller.announced_as:
                launch.record(caller.asks_for(lane.key, request))
            recorder.queued(request, "text_completion", None, max_tokens)
        recorder.queues(count, 0)
        recorder.flush()

    def inputs_ready(self, inputs: Mapping[str, Any], began: int) -> None:
        """A forward pass follows. An open step was a chunk of the prompt, and gave no token."""
        self._end_step(None)
        names = ("decoder_input_ids", "inputs_embeds", "input_ids")
        length = next(inputs[name] for name in names if inputs.get(name) is not None).shape[1]
        sees_whole_prompt = self._config.prefill_chunk_size is None and not self.model.config.is_encoder_decoder
        cached = max(0, self._width - length) if sees_whole_prompt else 0
        prefill = 0 if self._token_times else min(length, self._width)
        if self._cache is None and self._token_times and length >= self._latest.shape[1]:
            self._repeated_tokens += (length - 1) * self._rows
        self._begin_step(cached, prefill, prefill * self._rows, (length - prefill) * self._rows, began)

    def _begin_step(self, cached: int, prefill_each: int, prefill_tokens: int, decode_tokens: int, began: int) -> None:
        lane, recorder = self._lane, self._lane.recorder
        recorder.skip_to(next(lane.step_numbers))
        self.passes += 1
        if self.passes == 1:
            for request in self._requests:
                recorder.admitted(request, cached)
        prefills = dict.fromkeys(self._requests, prefill_each) if prefill_each else None
        recorder.step_scheduled(self._requests, prefill_tokens, decode_tokens, began, prefills)
        if recorder.is_snapshot_due(len(self._requests)):
            recorder.snapshot(self._requests, dict.fromkeys(self._requests, (None, len(self._token_times))), None)
        recorder.flush()
        lane.steps.step = recorder.scheduled_steps - 1
        lane.steps.begin()
        outcome = Call(None, (), {}, {})
        self._step = outcome, lane.steps.during(outcome)
        next(self._step[1])

    def criteria_checked(self, input_ids: Any, verdict: Any) -> None:
        """The loop reads the verdict next, which is where it waits for the device."""
        self._has_sampled, self._latest, self._awaited = True, input_ids, time.monotonic_ns()
        if self._beams is None and self._rows > 1:
            self._verdicts.append(verdict)
            _rows_guard.run(self._note_stops, verdict)

    def _note_stops(self, verdict: Any) -> None:
        """A row that stopped in an earlier step is still computed, but gets no token from this one."""
        if len(rows := self._stops.so_far()) > len(self._stopped):
            self._stopped = [self._requests[row] for row in rows]
        self._stops.add(verdict)

    def encoded(self, error: BaseException | None) -> None:
        self._end_step(None if type(error).__name__ in _ABORTS else error)

    def turn_ended(self) -> None:
        if self._has_sampled:
            self._end_step(None)

    def _end_step(self, error: BaseException | None) -> None:
        step, has_sampled, self._step, self._has_sampled = self._step, self._has_sampled, None, False
        if step is None:
            return
        step[0].error = error
        next(step[1], None)
        step[0].error = None
        now = time.monotonic_ns()
        self._lane.recorder.step_completed(0, self._stopped if has_sampled else self._requests, now, self._awaited)
        self._lane.recorder.flush()
        if has_sampled:
            self._token_times.append(now)
        if self.is_decoding and now >= self._measure_due:
            self._measure_due = now + MEASURE_NANOSECONDS
            _cache_guard.run(self._measure)

    def _measure(self) -> None:
        self._bytes = cache_bytes.measure(self._cache, self._device_type)
        if self._bytes is not None:
            launch.record(CacheBytesChanged(self._lane.key, *self._bytes))

    def end(self, result: Any, error: BaseException | None) -> None:
        failure = None if error is None else type(error).__name__
        self._end_step(None if failure in _ABORTS else error)
        _cache_guard.run(self._measure)
        if self._bytes is not None:
            launch.record(CacheBytesChanged(self._lane.key, 0, None if self._bytes[1] is None else 0))
        tensors = _rows_guard.run(self._tensors, result, error) if self.is_decoding else None
        self._cache = self._latest = self._mask = None
        self._verdicts, self._stops = [], sequences.Stops()
        if tensors is None:
            self._finish(failure, None)
        else:
            sequences.when_on_host(tensors, partial(self._finish, failure))

    def _tensors(self, result: Any, error: BaseException | None) -> list[Any]:
        whole = self._latest if error is not None else getattr(result, "sequences", result)
        return [
            whole[: len(self._requests), self._start :],
            sys.modules["torch"].stack(self._verdicts, dim=1) if self._verdicts else None,
            None if self._mask is None else self._mask.count_nonzero(dim=1),  # a mask may be of floats
            self._config._eos_token_tensor,
            self._config._pad_token_tensor,
        ]

    def _finish(self, failure: str | None, values: list[Any] | None) -> None:
        lane, count = self._lane, len(self._requests)
        try:
            endings, prompts = self._outcomes(values)
            shares = [None if size is None else size // count for size in self._bytes or (None, None)]
            for request, (tokens, reason), prompt in zip(self._requests, endings, prompts, strict=True):
                reason = reason if failure is None else "abort" if failure in _ABORTS else "error"
                last_token = max(self._token_times[:tokens], default=None)
                if repeated := self._repeated_tokens // count:
                    launch.record(TokensRepeated(lane.key, request, repeated, self._config.use_cache is not False))
                launch.record(RequestMeasured(lane.key, request, prompt, tokens, last_token, shares[0], shares[1]))
                launch.record(
                    RequestAnswered(lane.key, request, reason, tokens, failure if reason == "error" else None)
                )
                lane.recorder.finished(request, reason, tokens, 0)
            lane.recorder.queues(0, 0)
        finally:
            lane.recorder.flush()
            lane.hand_back()

    def _outcomes(self, values: list[Any] | None) -> tuple[list[sequences.Ending], list[int | None]]:
        count = len(self._requests)
        if values is None:
            return [sequences.Ending(len(self._token_times), "stop")] * count, [None] * count
        tokens, stops, prompts, end_ids, padding = values
        prompts, end_ids = prompts or [self._width] * self._rows, set(end_ids or ())
        if self._beams is None:
            return sequences.of_rows(tokens, stops or [[]] * count, end_ids, self._max_tokens), prompts
        prompts = [each for each in prompts[:: self._beams] for _ in range(self._config.num_return_sequences)]
        padding = padding[0] if isinstance(padding, list) else padding
        return sequences.of_beams(tokens, end_ids, padding, self._max_tokens), prompts
