"""A stand-in for SGLang's n-gram drafter and its verifying pass. Its scheduler and its counters are the real ones."""

from unittest.mock import MagicMock

SURPRISING = 12  # no draft is accepted for a prompt that begins with this token
TOKEN = 5


def assign_slots(rows, table, starts, ends, slots, _width):
    taken = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        table[row, start:end] = slots[taken : taken + end - start]
        taken += end - start


def install():
    import torch
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.mem_cache import allocation
    from sglang.srt.speculative import ngram_worker

    forward = ngram_worker.NGRAMWorker.forward_batch_generation

    def verify(worker, batch, *args, **kwargs):
        if not batch.forward_mode.is_decode():
            return forward(worker, batch, *args, **kwargs)
        width = worker.draft_token_num
        gains = [1 if it.origin_input_ids[0] == SURPRISING else width - it.spec_verify_ct % 2 for it in batch.reqs]
        gains = torch.tensor(gains, dtype=torch.int32)
        tokens = torch.full((len(gains) * width,), TOKEN, dtype=torch.int32)
        lengths = {"new_seq_lens": batch.seq_lens + gains, "accept_lens": gains}
        return ngram_worker.GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=tokens,
            can_run_cuda_graph=False,
            next_draft_input=ngram_worker.NgramVerifyInput(draft_token_num=width, accept_tokens=tokens, **lengths),
            speculative_num_draft_tokens=width,
            **lengths,
        )

    ngram_worker.NGRAMWorker.forward_batch_generation, ngram_worker.NgramCorpus = verify, MagicMock()
    cache_move.copy_all_layer_kv_cache_cpu, allocation.assign_req_to_token_pool_cpu = MagicMock(), assign_slots
