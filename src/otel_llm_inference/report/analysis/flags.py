"""The engines' own flags, chosen by the settings that a recording has. Advice names no flag but through this."""

import re

from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import shortened
from otel_llm_inference.schema import attr

# By engine and purpose. Those of transformers are fields of its `ContinuousBatchingConfig`.
FLAGS = {
    "vllm": {
        "memory": "--gpu-memory-utilization",
        "blocks": "--num-gpu-blocks-override",
        "bytes": "--kv-cache-memory-bytes",
        "kv dtype": "--kv-cache-dtype",
        "ranks": "--tensor-parallel-size",
        "slots": "--max-num-seqs",
        "active slots": "--max-num-active-seqs",
        "budget": "--max-num-batched-tokens",
        "scheduled budget": "--max-num-scheduled-tokens",
        "chunking": "--enable-chunked-prefill",
        "chunk": "--long-prefill-token-threshold",
        "adapters": "--max-loras",
        "media": "--limit-mm-per-prompt",
        "logprobs": "--max-logprobs",
        "speculation": "--speculative-config",
        "template": "--chat-template",
        "generation": "--override-generation-config",
        "dtype": "--dtype",
        "eager": "--enforce-eager",
        "tokenizer threads": "--renderer-num-workers",
        "servers": "--api-server-count",
        "offload": "--kv-offloading-size",
        "block": "--block-size",
        "match unit": "--prefix-match-unit",
        "retention": "--prefix-cache-retention-interval",
        "graphs": "--max-cudagraph-capture-size",
        "full batch": "--compilation-config.max_decode_cudagraph_capture_requests",
        "full tokens": "--compilation-config.max_decode_cudagraph_capture_tokens",
        "piecewise tokens": "--compilation-config.max_prefill_cudagraph_capture_tokens",
    },
    "sglang": {
        "memory": "--mem-fraction-static",
        "tokens": "--max-total-tokens",
        "kv dtype": "--kv-cache-dtype",
        "ranks": "--tp-size",
        "slots": "--max-running-requests",
        "budget": "--chunked-prefill-size",
        "chunk": "--chunked-prefill-size",
        "mixing": "--enable-mixed-chunk",
        "adapters": "--max-device-loras",
        "media": "--limit-mm-data-per-request",
        "servers": "--tokenizer-worker-num",
        "block": "--page-size",
        "window share": "--swa-full-tokens-ratio",
        "state share": "--mamba-full-memory-ratio",
        "host tier": "--enable-hierarchical-cache",
        "host ratio": "--hicache-ratio",
        "host size": "--hicache-size",
        "decode batch": "--cuda-graph-max-bs-decode",
        "collections": "--gc-threshold",
        "balancing": "--load-balance-method",
        "speculation": "--speculative-algorithm",
        "template": "--chat-template",
    },
    "transformers": {
        "memory": "max_memory_percent",
        "blocks": "num_blocks",
        "sectors": "num_sectors",
        "block": "page_size",
        "slots": "max_requests_per_batch",
        "budget": "max_batch_tokens",
        "chunk": "max_batch_tokens",
    },
}
_SETTINGS = {("vllm", "--kv-cache-dtype"): "cache_dtype"}  # where the setting is not named after its flag
_ALL_MEMORY = 0.98  # as a share of the device's. To raise it from here would gain next to nothing
_FIRST_WITH_V1 = (0, 10)  # the releases of vLLM before it are followed only as V0
_FIRST_WITH_COLD_EAGER = (0, 32)  # from this release of vLLM, --enforce-eager also turns off the warm-up of kernels


class Flags:
    """One recording's flags. A phrase names its flag in brackets, and is empty if the engine has none."""

    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        known = next((each for each in recorded.engines.values() if each.name in FLAGS), None)
        self.engine = known.name if known else ""
        release = tuple(map(int, re.findall(r"\d{1,4}", known.version or "")[:2])) if known else ()
        self._is_v0 = self.engine == "vllm" and (0, 0) < release < _FIRST_WITH_V1
        self._release = release

    def _name(self, purpose: str) -> str:
        return FLAGS.get(self.engine, {}).get(purpose, "")

    def _setting(self, purpose: str) -> str | None:
        name = self._name(purpose)
        own = name.rpartition(".")[2].lstrip("-").replace("-", "_")
        return self._recorded.settings.get(_SETTINGS.get((self.engine, name), own))

    def value(self, purpose: str) -> str | None:
        """None if it is off, or not known."""
        value = self._setting(purpose)
        return None if value in ("0", "False", "auto") else value

    def _number(self, purpose: str) -> float | None:
        value = self.value(purpose) or ""
        return float(value) if re.fullmatch(r"\d{1,18}(\.\d+)?", value, re.ASCII) else None

    def phrase(self, purpose: str, *remarks: str) -> str:
        name, value = self._name(purpose), self.value(purpose)
        return name and f" ({', '.join([name, *remarks, *([f'now {shortened(value, 20)}'] if value else [])])})"

    def _lower_of(self, usual: str, other: str) -> str:
        """The second can hold the scheduler below the first, which it then does no good to change."""
        limit, lower = self._number(usual), self._number(other)
        return self.phrase(other if limit and lower and lower < limit else usual)

    def slots(self) -> str:
        return self._lower_of("slots", "active slots")

    def budget(self) -> str:
        if self._is_unchunked:  # vLLM then refuses a budget below its longest request
            return self.phrase("budget", f"with {self._name('chunking')}")
        return self._lower_of("budget", "scheduled budget")

    def chunk(self) -> str:
        if self._is_v0:  # there the threshold only says which prompts are long
            return self.phrase("budget", f"with {self._name('chunking')}")
        if self._is_unchunked:
            return self.phrase("chunk", f"with {self._name('chunking')}")
        if self._name("mixing") and not self.value("mixing"):  # or decoding would wait for every chunk
            return self.phrase("chunk").replace(")", f", with {self._name('mixing')})")
        return self.phrase("chunk")

    def reached(self, purpose: str) -> int | None:
        """The most tokens of a traced prefill step, if this limit is higher. To lower it that far changes nothing."""
        most = self._recorded.largest_prefill_step
        return most if 0 < most < (self._number(purpose) or 0) else None

    @property
    def _is_unchunked(self) -> bool:
        return self._setting("chunking") == "False"

    def graphs(self, family: str, dimension: str) -> str:
        """For the largest of these buckets."""
        if self.engine == "vllm" and family in ("full", "piecewise") and self._setting("full batch") is None:
            return self.phrase("graphs", "in tokens")
        return self.phrase(f"{family} {dimension}")

    @property
    def skips_kernel_warmup(self) -> bool:
        return self.engine == "vllm" and self._release >= _FIRST_WITH_COLD_EAGER and self.value("eager") == "True"

    def offload(self) -> str:
        if self._name("host tier"):
            if self.value("host size"):  # it overrides the ratio
                return self.phrase("host size", "in GB for each rank")
            turn_on = [] if self.value("host tier") else [f"with {self._name('host tier')}"]
            return self.phrase("host ratio", "in times the GPU's pool", *turn_on)
        has_other_connector = "kv_connector" in self._recorded.settings and not self.value("offload")
        # The flag would replace that connector.
        return "" if has_other_connector or self._is_v0 else self.phrase("offload", "in GiB")

    def leaving_out(self, purpose: str) -> str:
        return (name := self._name(purpose)) and f" (leave out {name})"

    def drafts_up_to(self, batch: int) -> str:
        """For a scheduler that can choose the number of drafts by the batch's size."""
        drafts, slots = self._recorded.settings.get("num_speculative_tokens", ""), self._number("slots")
        if "num_speculative_tokens_per_batch_size" not in self._recorded.settings or not drafts.isdecimal():
            return ""
        ranges = f"[[1, {batch}, {drafts}], [{batch + 1}, {max(batch + 1, round(slots or 0))}, 0]]"
        return f' (in {self._name("speculation")}, set "num_speculative_tokens_per_batch_size": {ranges})'

    def fewer_collections(self) -> str:
        """What to do about long garbage collections, as whole sentences."""
        find = "look for what keeps making objects that live on, such as a middleware or a plugin"
        if self.engine == "vllm" and not self._is_v0:
            return f"vLLM already freezes the objects of its start-up, so {find}."
        if self.engine == "sglang":
            fewer = f"Or collect less often{self.phrase('collections')}."
            if self._recorded.metered.has_server:
                return f"SGLang's server already freezes the objects of its start-up, so {find}. {fewer}"
            return f"Call the engine's freeze_gc() after warm-up. {fewer}"
        return "Call gc.freeze() in that process after warm-up, and look for what keeps millions of objects alive."

    def cache_size(self) -> str:
        return self.phrase(self._cap() or "memory")

    def more_cache(self) -> str:
        """How to make room for more tokens, without a full stop."""
        if cap := self._cap():
            layouts = filter(None, (each.layout for each in self._recorded.engines.values()))
            has_groups = any((each.attributes.integer(attr.KV_GROUPS) or 0) > 1 for each in layouts)
            remarks = ["for each kind of layer"] * (has_groups and (self.engine, cap) == ("transformers", "blocks"))
            return f"Give the KV cache more memory{self.phrase(cap, *remarks)}"
        share = self._number("memory")
        if share is None and self.engine == "vllm":  # unless it is set, recent releases take all of it on a GPU
            return f"Give the KV cache more memory{self.phrase('memory', 'if it is set below 1')}"
        if share is None or share < _ALL_MEMORY:
            return f"Give the KV cache more memory{self.phrase('memory')}"
        full = f"The engine has all the GPU's memory already{self.phrase('memory')}."
        if self._name("kv dtype") and (self.value("kv dtype") or "float16").endswith(("16", "32")):
            return f"{full} Keep the KV cache in 8 bits{self.phrase('kv dtype', 'at some cost in accuracy')}"
        return f"{full} Spread the model over more GPUs{self.phrase('ranks')}"

    def _cap(self) -> str | None:
        """The setting that fixes the pool's size, whatever memory there is."""
        sizes = [((each.device_blocks or 0) + 1) * (each.block_size or 0) for each in self._recorded.engines.values()]
        if (tokens := self._number("tokens")) and max(sizes) > tokens:
            return "tokens"
        return next(filter(self.value, ("sectors", "blocks", "bytes")), None)
