"""The real V0 engine with each of our stand-ins for the Habana fork's runner. A preemption shrinks the batch."""

import json
from pathlib import Path

import rig_v0_worker
import standin_runner
import vllm.worker
from rig_v0_engine import ARGUMENTS
from vllm import LLM, SamplingParams


class ForkWorker(rig_v0_worker.RigWorker):
    def __init__(self, vllm_config, **arguments):
        super().__init__(vllm_config, **arguments)
        self.model_runner = RUNNERS[vllm_config.model_config.served_model_name](vllm_config)

    def determine_num_available_blocks(self):
        self.model_runner.profile_run()
        return 256, 0

    def _warm_up_model(self):
        self.model_runner.warmup_model(None)

    def execute_model(self, execute_model_req=None):
        if execute_model_req.seq_group_metadata_list:
            self.model_runner.serve(execute_model_req.seq_group_metadata_list)
        return super().execute_model(execute_model_req)


vllm.worker.__path__.insert(0, str(Path(standin_runner.__file__).parent))
from vllm.worker import habana_model_runner, hpu_model_runner  # noqa: E402

RUNNERS = {"early": habana_model_runner.HabanaModelRunner, "last": hpu_model_runner.HPUModelRunner}
rig_v0_worker.RigWorker, truth = ForkWorker, {}
for name in RUNNERS:
    llm = LLM(**ARGUMENTS | {"served_model_name": name, "max_num_seqs": 4}, num_gpu_blocks_override=14)
    prompts = [{"prompt_token_ids": [20 + at] * 20} for at in range(4)]
    llm.generate(prompts, SamplingParams(max_tokens=9), use_tqdm=False)
    worker = llm.llm_engine.model_executor.driver_worker.worker
    truth[name] = {"calls": worker.model_runner.calls, "batches": worker.batches}
print("RESULT", json.dumps(truth))
