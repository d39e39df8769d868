"""The rig's model-free worker, running each batch through the stand-in Gaudi runner."""

from rig_worker import RigWorker
from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner


class PaddingWorker(RigWorker):
    def init_device(self):
        super().init_device()
        self.model_runner = HPUModelRunner(self.vllm_config)
        self.tables = {}
        self.truth.calls = self.model_runner.calls

    def initialize_from_config(self, config):
        super().initialize_from_config(config)
        self.model_runner.bucketing_manager.num_hpu_blocks = config.num_blocks

    def compile_or_warm_up_model(self):
        self.model_runner.warmup_model()
        return super().compile_or_warm_up_model()

    def run_batch(self, output):
        running, tokens, logged = output.scheduled_cached_reqs, output.num_scheduled_tokens, len(self.truth.calls)
        # A preempted request comes back as a new one.
        self.tables |= {new.req_id: list(new.block_ids[0]) for new in output.scheduled_new_reqs}
        for id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            self.tables[id] = self.tables[id] + list(added[0] if added else ())
        prompts = [tokens[new.req_id] for new in output.scheduled_new_reqs]
        self.model_runner.run_step(prompts, [self.tables[id] for id in running.req_ids])
        for call in self.truth.calls[logged:]:
            call["step"] = len(self.truth.batches)
