"""The process in which the engine runs, and perhaps dies."""

import json
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from otel_llm_inference.dump.reader import Dump
from otel_llm_inference.dump.replay import plan
from otel_llm_inference.dump.replay.player import Player, Progress

_MESSAGE_CHARACTERS = 600


def main(job: dict[str, Any], reports: int) -> None:
    def tell(progress: Progress) -> None:
        os.write(reports, json.dumps(vars(progress)).encode() + b"\n")

    dump = Dump({}, {number: Path(path) for number, path in job["files"]})
    player = Player(plan.events_of(dump, job["start"], job["events"]), job["first_step"], job["steps"], tell)
    progress = player.progress
    try:
        module = import_module(f"otel_llm_inference.dump.replay.{job['engine']}_engine")
        progress.engine_version = module.VERSION
        engine = module.Engine(player, job["model"], job["settings"], job["is_trusted"])
        player.play(engine)
    except Exception as error:
        traceback.print_exc()
        progress.error, progress.message = type(error).__name__, str(error)[:_MESSAGE_CHARACTERS]
        tell(progress)
    else:
        engine.close()


if __name__ == "__main__":
    main(json.load(sys.stdin), int(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # the engine's threads may never end
