"""Answers a scheduler's steps with made-up tokens, and finishes copies after a random delay."""

import random
from collections import deque

import torch
from rig_copies import finish_copies
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput

from engines.vllm.foreign_connector import Transfers

STOP_TOKEN = 2


class MadeUpWorker:
    def __init__(self, case):
        self._case = case
        self._random = random.Random(case.seed)
        self._copies = deque()
        self._steps = 0
        self.stored = self.loaded = self.failed_loads = 0

    @property
    def is_copying(self):
        return bool(self._copies)

    def execute(self, output, requests):
        ids = list(output.num_scheduled_tokens)
        answered = [not requests[id].is_prefill_chunk for id in ids]
        fields = {"req_ids": ids, "kv_connector_output": self._copy(output.kv_connector_metadata)}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {id: at for at, id in enumerate(ids)}
        if self._case.pooling:
            return ModelRunnerOutput(**fields, pooler_output=[torch.zeros(1) if each else None for each in answered])
        drafts = output.scheduled_spec_decode_tokens
        tokens = [self._sample(len(drafts.get(id, ()))) if due else [] for id, due in zip(ids, answered, strict=True)]
        return ModelRunnerOutput(**fields, sampled_token_ids=tokens)

    def draft(self, ids):
        return DraftTokenIds(ids, [[3] * self._random.randint(0, self._case.draft_tokens) for _ in ids])

    def _sample(self, drafts):
        """Mostly one token, so that requests with one prompt often go on alike."""
        weights = [1, 0.1, self._case.stop_chance]
        return self._random.choices([3, 4, STOP_TOKEN], weights, k=1 + self._random.randint(0, drafts))

    def _copy(self, orders):
        if orders is None:
            return None
        self._steps += 1
        done = self._transfer(orders) if isinstance(orders, Transfers) else finish_copies(orders, self)
        if done.finished_recving or done.finished_sending or _has_news(done.kv_connector_worker_meta):
            self._copies.append((self._steps + self._random.randint(0, self._case.copy_delay), done))
        due = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        while self._copies and self._copies[0][0] <= self._steps:
            _merge(self._copies.popleft()[1], due)
        return due

    def _transfer(self, orders):
        failed = {block for block in orders.loads.values() if self._random.random() < 0.3}
        self.failed_loads += len(failed)
        return KVConnectorOutput(orders.sends, set(orders.loads), invalid_block_ids=failed)


def _has_news(meta):
    return getattr(meta, "completed_jobs", None) or getattr(meta, "completed_store_events", None)


def _merge(done, into):
    into.finished_sending |= done.finished_sending or set()
    into.finished_recving |= done.finished_recving or set()
    into.invalid_block_ids |= done.invalid_block_ids
    earlier, meta = into.kv_connector_worker_meta, done.kv_connector_worker_meta
    into.kv_connector_worker_meta = earlier.aggregate(meta) if earlier else meta
