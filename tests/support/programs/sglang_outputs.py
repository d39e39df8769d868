"""SGLang's offline engine with speculation: healthy answers, and with the argument `faults` some that are not."""

import json
import sys

import sglang
from rig_sglang_drafts import SURPRISING
from rig_sglang_engine import ARGUMENTS

CONTEXT, PROMPT_TOKENS = 512, 20
answers = {}


def generate(name, count, first=10, **sampling):
    ids, prompts = [f"{name}-{at}" for at in range(count)], [[first] * PROMPT_TOKENS] * count
    told = engine.generate(input_ids=prompts, sampling_params={"temperature": 0, **sampling}, rid=ids)
    answers.update(zip(ids, (each["meta_info"] for each in told), strict=True))


if __name__ == "__main__":
    engine = sglang.Engine(
        **ARGUMENTS,
        max_total_tokens=8192,
        context_length=CONTEXT,
        speculative_algorithm="NGRAM",
        speculative_num_draft_tokens=4,
    )
    generate("capped", 12, max_new_tokens=100)
    generate("benchmark", 2, max_new_tokens=None, ignore_eos=True)
    if "faults" in sys.argv:
        generate("runaway", 8, max_new_tokens=None)
        generate("rejected", 12, SURPRISING, max_new_tokens=150)
    print("RESULT", json.dumps(answers), flush=True)
    engine.shutdown()
