"""Records a sample of the store's format on real vLLM: `cd tests && python -m support.recording_sample FOLDER`.

A sample stays as it is, so this is for the next format. It prints the engine's own account, for the sample's test.
"""

import json
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from otel_llm_inference.store import contents, segment
from otel_llm_inference.store.contents import Preamble, Series, Spans
from support.launching import PROGRAMS, Launch
from support.recordings import without_this_machine


def _keep(recording, sample):
    def plain(value):
        text = without_this_machine(msgspec.json.encode(value).decode(), recording.parent)
        return contents.pack(msgspec.json.decode(text, type=list[Series] if type(value) is list else type(value)))

    sample.mkdir()
    shutil.copy(recording / "run.jsonl", sample)
    kinds = {"requests": Spans, "incidents": Spans, "metrics": list[Series]}
    for path in recording.glob("*.sqlite"):
        preambles: dict[str, Preamble] = segment.preambles(path)
        with closing(segment.Writer(sample / path.name)) as writer:
            for chunk in segment.chunks(path, [each.row for each in segment.places(path)]):
                parts = {name: plain(contents.unpack(getattr(chunk, name), kind)) for name, kind in kinds.items()}
                writer.add([replace(chunk, **parts)], plain(preambles[chunk.reporter]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        command = ["otel-llm-inference", "run", "--out", "out", "--", "python", PROGRAMS / "vllm_offline.py", name]
        run = Launch(Path(name), command, "vllm", launcher=False).finish()
        _keep(Path(name, "out"), Path(sys.argv[1]))
        print(json.dumps({id: [prompt, len(output)] for id, (prompt, output) in run.result.items()}))
        print(Path(name, "truth-0.json").read_text())
