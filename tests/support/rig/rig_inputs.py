"""A rig worker that builds each step's inputs as a model runner does, and writes them down before it runs them."""

import json
from pathlib import Path

from rig_worker import RigWorker


class InputsWorker(RigWorker):
    def init_device(self):
        super().init_device()
        self.tokens, self.tables, self.temperatures = {}, {}, {}

    def next_tokens(self, output):
        running = output.scheduled_cached_reqs
        prefixes = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for id, groups in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, new in zip(self.tables[id], groups or (), strict=False):
                table += new
        for new in output.scheduled_new_reqs:
            prefixes[new.req_id] = new.num_computed_tokens
            self.tokens[new.req_id] = list(new.prefill_token_ids)
            self.tables[new.req_id] = [list(table) for table in new.block_ids]
            self.temperatures[new.req_id] = new.sampling_params.temperature
        rows = {
            id: {
                "token_ids": self.tokens[id][prefixes[id] : prefixes[id] + count],
                "positions": list(range(prefixes[id], prefixes[id] + count)),
                "block_tables": self.tables[id],
                "temperature": self.temperatures[id],
            }
            for id, count in output.num_scheduled_tokens.items()
        }
        if rows:
            with Path(self.options["truth"], "inputs.jsonl").open("a") as file:
                print(json.dumps(rows), file=file)
        sampled = super().next_tokens(output)
        for id, tokens in sampled.items():
            self.tokens[id] += tokens
        return sampled
