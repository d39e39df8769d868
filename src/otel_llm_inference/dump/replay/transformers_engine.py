"""transformers' continuous batching, stepped from this thread in place of the manager's own."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import torch
import transformers

from otel_llm_inference.dump.replay.player import Player
from otel_llm_inference.dump.state import Request

VERSION = transformers.__version__
_LOADING = "dtype", "attn_implementation", "trust_remote_code", "revision", "device_map"


class Engine:
    """A continuous-batching manager that the player can step."""

    def __init__(self, player: Player, model: str, settings: dict[str, Any], is_trusted: bool) -> None:
        self._player = player
        loading = {"trust_remote_code": False} | {name: settings.pop(name) for name in _LOADING if name in settings}
        pickles = {} if is_trusted else {"use_safetensors": True}
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, **loading, **pickles)
        device = settings.pop("device", "cpu")
        if "device_map" not in loading:
            self._model.to(device)
        names = {field.name for field in fields(transformers.ContinuousBatchingConfig)}
        batching = {name: settings.pop(name) for name in names if name in settings}
        batching["use_async_batching"] = False
        if isinstance(batching.get("use_cuda_graph"), list):
            batching["use_cuda_graph"] = tuple(batching["use_cuda_graph"])
        if unknown := settings.keys() - transformers.GenerationConfig().to_dict().keys():
            raise TypeError(f"transformers has no setting {min(unknown)}")
        self._manager = self._model.init_continuous_batching(
            transformers.GenerationConfig(**settings), transformers.ContinuousBatchingConfig(**batching)
        )
        build = getattr(self._manager, "_get_batch_processor", None) or self._manager._create_batch_processor
        self._processor = self._manager.batch_processor = build()

    def is_greedy(self, sampling: Mapping[str, Any]) -> bool:
        return not sampling.get("do_sample")

    def add(self, request: Request, prompt: list[int], sampling: dict[str, Any]) -> None:
        if "forked_from" in request.extras and not request.is_restated:  # the engine will fork it again
            return
        own = {name: sampling[name] for name in self._manager.logit_processor.supported_keys if name in sampling}
        sequences = self._manager.num_return_sequences
        if request.output_on_arrival:  # it has been forked already
            self._manager.num_return_sequences = 1
        max_tokens, eos = sampling.get("max_tokens"), sampling.get("eos_token_id", -1)
        self._manager.add_request(prompt, request_id=request.id, max_new_tokens=max_tokens, eos_token_id=eos, **own)
        self._manager.num_return_sequences = sequences

    def abort(self, request: str) -> None:
        """At once: a cancellation that waited in the queue would also end a later request with this id."""
        scheduler = self._processor.scheduler
        self._processor._update_tp_group_state()
        scheduler.set_request_cancellation(request)
        for state in scheduler.clear_cancelled_requests():
            self._processor.offloading_manager.free_request_cpu_cache(state)

    def has_work(self) -> bool:
        return bool(self._processor.has_pending_requests() or not self._manager.input_queue.empty())

    def turn(self) -> None:
        with torch.no_grad():
            if not self._processor.prepare_next_batch():
                return
            entries = self._processor.inputs_and_outputs.requests_in_batch
            lengths = [(each.state, each.query_length, len(each.state.generated_tokens)) for each in entries]
            self._player.scheduled({it.request_id: (it.position_offset - new, new) for it, new, _ in lengths})
            self._processor._generation_step(self._model)
            self._processor.update_batch()
        self._player.completed({state.request_id: state.generated_tokens[done:] for state, _, done in lengths})

    def catch_up(self, prefixes: Iterable[tuple[str, int]]) -> None:
        parked: dict[str, Any] = {}
        processor = self._processor
        budget, active = processor.max_batch_tokens, processor.scheduler.active_requests
        for id, prefix in prefixes:
            done, before = 0, -1
            while before < done < prefix:
                processor.max_batch_tokens = min(budget, prefix - done)
                self.turn()
                before, done = done, active[id].position_offset if id in active else done
            parked |= active
            active.clear()
        processor.max_batch_tokens = budget
        active |= parked

    def stop_scheduling(self) -> None:
        """A turn schedules one step and finishes it, so none runs ahead."""

    def close(self) -> None:
        self._manager.destroy()
