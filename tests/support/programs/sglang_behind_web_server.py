"""SGLang's offline engine behind a web server that answers one client at a time."""

import rig_web
import sglang
from rig_sglang_engine import ARGUMENTS


def answer():
    engine.generate(input_ids=[3] * 20, sampling_params={"max_new_tokens": 60, "ignore_eos": True})


if __name__ == "__main__":
    engine = sglang.Engine(
        **ARGUMENTS,
        max_total_tokens=1024,
    )
    with rig_web.with_one_thread(answer) as port:
        rig_web.load(port, "/", clients=4, each=8)
    engine.shutdown()
