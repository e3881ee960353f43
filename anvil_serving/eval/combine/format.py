"""The combined result. It holds its replicas' results whole, so that a reader can work out every figure again."""

from typing import Literal

from pydantic import Field

from anvil_serving.eval.benchmark.result import Amount, Count, Metrics, Part, Result, Workload


class Bounds(Part):
    lower: Amount
    upper: Amount


class Joined(Metrics):
    """Figures from the pooled requests. Each rate is the lower bound: it is taken over the longest window."""

    window_s: Bounds = Field(description="The union of the replicas' windows.")
    output_tokens_per_s_bounds: Bounds
    overlap: Amount = Field(description="The share of the union in which every replica was under load.")


class CombinedLevel(Joined):
    concurrency: Count | None = Field(description="The sum over the replicas, as is `rate`.")
    rate: Amount | None
    runs: tuple[Joined, ...] = Field(min_length=1)


class Input(Part):
    name: str
    sha256: str


class Combined(Part):
    version: Literal[1] = 1
    kind: Literal["combined"] = "combined"
    clock_error_s: Amount | None = Field(description="How far each host's clock may be out, if that was given.")
    warnings: tuple[str, ...]
    inputs: tuple[Input, ...] = Field(min_length=2)
    workload: Workload
    levels: tuple[CombinedLevel, ...] = Field(min_length=1)
    replicas: tuple[Result, ...] = Field(min_length=2)
