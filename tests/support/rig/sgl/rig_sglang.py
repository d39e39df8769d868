"""A plugin for SGLang's processes. RIG_SGLANG names the parts that it adds: a witness, stand-ins and faults."""

import itertools
import json
import os
import time

import rig_sglang_device as device
import rig_sglang_drafts as drafts
import rig_sglang_encoder as encoder

PARTS = os.environ.get("RIG_SGLANG", "").split()
COMPILING_TOKENS = 29  # a step of so many compiles, as does the first
evictions = []


def write(**values):
    with open("truth.jsonl", "a") as file:
        print(json.dumps(values), file=file)


def note_evictions(evict):
    def run(tree, *args, **kwargs):
        evictions.append(result := evict(tree, *args, **kwargs))
        return result

    return run


def note_steps(run_batch):
    """What SGLang's own lists, pools and tables hold as each step begins."""

    def run(scheduler, batch, *args, **kwargs):
        page, pool = scheduler.page_size, scheduler.pool_stats_observer.get_pool_stats()
        running = [*scheduler.running_reqs, *scheduler.prefill_launched_reqs, *scheduler.chunked_reqs]
        pools = {"device": [pool.full_num_used, pool.full_evictable_size, pool.full_available_size]}
        if scheduler.enable_hierarchical_cache:
            scheduler.metrics_reporter._log_hicache_stats()
            stats = scheduler.metrics_reporter.stats
            used = stats.hicache_host_used_tokens
            pools["host"] = [0, used, stats.hicache_host_total_tokens - used]
        is_extend = batch.forward_mode.is_extend()
        write(
            step=scheduler.forward_ct + 1,
            batch=sorted(each.rid for each in batch.reqs),
            tokens=batch.extend_num_tokens if is_extend else len(batch.reqs),
            pages={each.rid: -(-each.kv.kv_allocated_len // page) for each in running},
            pools={tier: [tokens // page for tokens in parts] for tier, parts in pools.items()},
            evictions=sum(each.num_tokens_evicted for each in evictions) // page,
            queues=[len(running), len(scheduler.waiting_queue) + len(scheduler.grammar_manager.grammar_queue)],
        )
        return run_batch(scheduler, batch, *args, **kwargs)

    return run


def leak(release):
    def leaking(retirer, request, **options):
        release(retirer, request, **options)
        if request.rid == "leaky":
            retirer.tree_cache.token_to_kv_pool_allocator.alloc(32)

    return leaking


def slow_grammar(compile_regex):
    def slow(*args, **kwargs):
        time.sleep(0.5)
        return compile_regex(*args, **kwargs)

    return slow


def failing_on_poison(handle):
    def run(manager, outputs):
        if "poison" in outputs.rids:
            raise OverflowError
        return handle(manager, outputs)

    return run


def failing_mid_stream(dump):
    chunks = itertools.count()

    def run(chunk, **options):
        if chunk.id == "error-chunk" and next(chunks) == 2:
            raise KeyError
        return dump(chunk, **options)

    return run


def breaking_off(generate):
    async def run(serving, request, *args):
        async for chunk in generate(serving, request, *args):
            if request.rid == "broken" and "[DONE]" in chunk:
                raise KeyError
            yield chunk

    return run


def compiling(forward):
    import torch

    doubled = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)

    def run(model, input_ids, *args, **kwargs):
        doubled(torch.zeros(1 + (len(input_ids) == COMPILING_TOKENS)))
        return forward(model, input_ids, *args, **kwargs)

    return run


def install():
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer

    if "paced" in PARTS:
        Scheduler.run_batch = device.paced(Scheduler.run_batch)
    if "no_model" in PARTS:
        device.skip_the_model()
    if "lockstep" in PARTS:
        device.step_together(write)
    if "host" in PARTS:
        device.skip_host_copies(write)
    if "images" in PARTS:
        encoder.install()
    if "drafts" in PARTS:
        drafts.install()
    if "graphs" in PARTS:
        device.pretend_graphs()
    if "truth" in PARTS:
        from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

        Scheduler.run_batch = note_steps(Scheduler.run_batch)
        UnifiedRadixCache._evict = note_evictions(UnifiedRadixCache._evict)
    if "faults" in PARTS:
        from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
        from sglang.srt.entrypoints.openai.protocol import CompletionStreamResponse
        from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion as Serving
        from sglang.srt.managers.detokenizer_manager import DetokenizerManager
        from sglang.srt.models.llama import LlamaForCausalLM

        CompletionStreamResponse.model_dump_json = failing_mid_stream(CompletionStreamResponse.model_dump_json)
        Serving._generate_completion_stream = breaking_off(Serving._generate_completion_stream)
        LlamaForCausalLM.forward = compiling(LlamaForCausalLM.forward)
        DetokenizerManager.handle_batch_token_id_out = failing_on_poison(DetokenizerManager.handle_batch_token_id_out)
        RequestRetirer.release = leak(RequestRetirer.release)
        XGrammarGrammarBackend.dispatch_regex = slow_grammar(XGrammarGrammarBackend.dispatch_regex)
