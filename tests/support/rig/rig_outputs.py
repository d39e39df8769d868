"""A rig worker that drafts, accepts drafts and counts NaNs. The first token of a prompt says how its request fares.

In every step it proposes `num_speculative_tokens` drafts for each request, and accepts them as the prompt says.
"""

from rig_worker import RigWorker
from vllm import envs
from vllm.v1.outputs import DraftTokenIds

PREDICTABLE, MIDDLING, SURPRISING = 10, 11, 12  # most drafts are accepted; one in every other step is; none is
OVERFLOWING = 13  # its logits have NaNs from the output token NAN_AT on
END_OF_TURN, TURN_TOKENS = 950, 40  # the model ends its turn with this token after so many, and would then go on
NAN_AT, NANS = 30, 17


class OutputsWorker(RigWorker):
    def init_device(self):
        super().init_device()
        self.prompts, self.answered, self.width = {}, [], 0
        self.truth.first_nans = None  # the step, its batch, and those that had NaNs

    def execute_model(self, output):
        self.prompts |= {new.req_id: new.prompt_token_ids for new in output.scheduled_new_reqs}
        returned = super().execute_model(output)
        if not output.num_scheduled_tokens:
            return returned
        result, nans = self.result, {}
        for id, (count, computed), tokens in zip(result.req_ids, self.rows, result.sampled_token_ids, strict=True):
            prompt, drafts = self.prompts[id], len(output.scheduled_spec_decode_tokens.get(id, ()))
            done = computed + count - drafts - len(prompt)  # its output tokens so far
            if tokens:
                most = {SURPRISING: 0, MIDDLING: done % 3 % 2}.get(prompt[0], drafts - done % 2)
                accepted = max(0, min(drafts, most))
                tokens[:] = [END_OF_TURN if done + at + 1 == TURN_TOKENS else 5 for at in range(1 + accepted)]
            nans[id] = NANS * (prompt[0] == OVERFLOWING and done >= NAN_AT)
        if envs.VLLM_COMPUTE_NANS_IN_LOGITS:
            result.num_nans_in_logits = nans
        if any(nans.values()) and not self.truth.first_nans:
            self.truth.first_nans = len(self.truth.batches), result.req_ids, [id for id in nans if nans[id]]
        self.answered = [id for id, tokens in zip(result.req_ids, result.sampled_token_ids, strict=True) if tokens]
        self.width = output.num_spec_tokens_to_schedule
        return returned

    def take_draft_token_ids(self):
        return DraftTokenIds(self.answered, [[5] * self.width for _ in self.answered])
