"""SGLang's offline engine behind a web server that answers one client at a time."""

from pathlib import Path

import rig_web
import sglang


def answer():
    engine.generate(input_ids=[3] * 20, sampling_params={"max_new_tokens": 60, "ignore_eos": True})


if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=str(Path(__file__).parents[1] / "rig/model"),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        max_total_tokens=1024,
    )
    with rig_web.with_one_thread(answer) as port:
        rig_web.load(port, "/", clients=4, each=8)
    engine.shutdown()
