"""What the scheduler told the worker, counted with no help from the product."""

import json
from collections import Counter
from pathlib import Path


class Truth:
    def __init__(self, folder, rank):
        self._path = folder and Path(folder, f"truth-{rank}.json")
        self._held = Counter()
        self.batches = []
        self.peaks = Counter()
        self.preemptions = Counter()
        self.compiles = []
        self.device_seconds = []
        self.blocks = self.stored = self.loaded = 0

    def told(self, output):
        if not self._path:
            return
        self.preemptions.update(output.preempted_req_ids or ())
        for id in output.preempted_req_ids or ():
            self._held[id] = 0
        for new in output.scheduled_new_reqs:
            self._held[new.req_id] = sum(map(len, new.block_ids))
        running = output.scheduled_cached_reqs
        for id, groups in zip(running.req_ids, running.new_block_ids, strict=True):
            self._held[id] += sum(map(len, groups or ()))
        for id in output.num_scheduled_tokens:
            self.peaks[id] = max(self.peaks[id], self._held[id])
        if output.num_scheduled_tokens:
            self.batches.append(dict(output.num_scheduled_tokens))

    def ran(self, seconds):
        if self._path:
            self.device_seconds.append(seconds)

    def compiled(self, shape):
        """A compile in warm-up has step 0."""
        self.compiles.append({"shape": list(shape), "step": len(self.batches)})

    def save(self):
        if self._path:
            draft = self._path.with_suffix(".draft")  # vLLM may kill the worker as it writes
            draft.write_text(json.dumps({key: value for key, value in vars(self).items() if key[0] != "_"}))
            draft.rename(self._path)
