"""An ordinary transformers program. It runs on a CPU or a GPU.

Three people are chatting when someone asks for a summary of a long document, and their answers freeze.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = {"chat-tides": "Explain the tides.", "chat-bread": "How is bread made?", "chat-primes": "What is a prime?"}
DOCUMENT = " ".join(f"On day {day} the river stood at {day * 7 % 31} feet." for day in range(1, 100))
CHAT_TOKENS, SUMMARY_TOKENS, TOKENS_BEFORE_SUMMARY = 32, 4, 36
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHING = ContinuousBatchingConfig(
    page_size=16, num_blocks=256, max_batch_tokens=512, use_cuda_graph=False, auto_switch_to_flash=False
)


def main():
    print(f"Loading {MODEL} on {DEVICE} (a download of 270 MB, the first time) ...", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), BATCHING)

    def ask(name, text, tokens):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        manager.add_request(chat["input_ids"], request_id=name, max_new_tokens=tokens, streaming=True)

    manager.warmup()
    manager.start()
    for name, question in CHATS.items():
        ask(name, question, CHAT_TOKENS)
    unanswered = len(CHATS) + 1
    try:
        for count, output in enumerate(manager, 1):
            if count == TOKENS_BEFORE_SUMMARY:
                ask("long-summary", f"Summarise this log. {DOCUMENT}", SUMMARY_TOKENS)
            if output.is_finished():
                text = output.error or tokenizer.decode(output.generated_tokens)
                print(f"{output.request_id}: {' '.join(text.split())[:90]}", flush=True)
                if not (unanswered := unanswered - 1):
                    break
    finally:
        manager.stop(hard_stop=True)
    if error := manager.background_thread_status.fatal_error:
        raise error


if __name__ == "__main__":
    main()
