"""What the child has found so far. It is sent at every step, since the child may not live to send another."""

from dataclasses import dataclass


@dataclass
class Progress:
    stage: str = "starting"  # then catching up, replaying and done
    engine_version: str = ""
    step: int = 0  # the dump's number for the last step scheduled
    steps: int = 0
    in_flight: int = 0  # how many steps, up to that one, have no output yet
    workers_are_apart: bool = False
    batches_differing: int = 0
    first_batch_difference: str = ""
    tokens_compared: int = 0
    requests_differing: int = 0
    first_token_difference: str = ""
    error: str = ""
    message: str = ""
    is_refusal: bool = False  # the error came before the engine had run anything of what caused it
