"""The result that llama-bench prints."""

from contextlib import suppress

from pydantic import BaseModel, PositiveInt, ValidationError

from harness.parsers.lines import Log
from harness.schema.speed import SpeedTest


class Printed(BaseModel):
    """The part of a line of `-o jsonl` that is used. Its `backends` and `n_gpu_layers` only repeat the request."""

    build_commit: str
    n_prompt: int
    n_gen: int
    n_depth: int = 0
    n_threads: int
    n_batch: int
    n_ubatch: int
    type_k: str
    type_v: str
    samples_ns: list[PositiveInt]

    def is_of(self, work: SpeedTest, repetitions: int) -> bool:
        shape = (work.tokens, 0) if work.test == "prefill" else (0, work.tokens)
        return (self.n_prompt, self.n_gen, self.n_depth, len(self.samples_ns)) == (*shape, work.depth, repetitions)

    def conditions(self) -> dict[str, object]:
        return {
            "threads": self.n_threads,
            "batch": self.n_batch,
            "micro_batch": self.n_ubatch,
            "cache_type_k": self.type_k,
            "cache_type_v": self.type_v,
        }


def read_result(output: Log) -> Printed | None:
    with suppress(ValueError, ValidationError):
        (line,) = (line for line in "".join(output.pieces).split("\n") if line.startswith("{"))
        return Printed.model_validate_json(line)
    return None
