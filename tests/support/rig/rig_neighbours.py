"""A rig worker whose steps also pay for images and for logprobs.

Its options, besides the rig's:

    image_ms     device time of each image that runs through the encoder
    logprobs_ms  that of each row which asks for logprobs
"""

import numpy
from rig_worker import RigWorker
from vllm.v1.outputs import LogprobsLists


class NeighboursWorker(RigWorker):
    def init_device(self):
        super().init_device()
        self.logprobs = {}
        self.truth.added = []  # for each step and kind of work, the seconds that each request added

    def execute_model(self, output):
        self.logprobs |= {new.req_id: new.sampling_params.logprobs for new in output.scheduled_new_reqs}
        returned = super().execute_model(output)
        rows = len(output.num_scheduled_tokens)
        if most := max((self.logprobs[id] or 0 for id in output.num_scheduled_tokens), default=0):
            ids = numpy.tile(numpy.arange(most + 1), (rows, 1))
            self.result.logprobs = LogprobsLists(ids, numpy.full(ids.shape, -1.0), numpy.ones(rows, int))
        return returned

    def run_batch(self, output):
        tokens, options, usual = output.num_scheduled_tokens, self.options, self.options["step_ms"]
        added = {
            "prefill": {id: count * options["token_us"] / 1e6 for id, count in tokens.items() if count > 1},
            "encoder": {id: len(at) * options["image_ms"] / 1e3 for id, at in output.scheduled_encoder_inputs.items()},
            "logprobs": {id: options["logprobs_ms"] / 1e3 for id in tokens if self.logprobs[id]},
        }
        self.truth.added.append(added)
        options["step_ms"] += 1e3 * (sum(added["encoder"].values()) + sum(added["logprobs"].values()))
        super().run_batch(output)
        options["step_ms"] = usual

    def reset_mm_cache(self):
        pass
