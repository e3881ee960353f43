"""Before the clock starts: which optional fields the server takes, and how many words make a prompt's length."""

from dataclasses import dataclass, replace

from anvil_serving.engines.call import blanked, error_message, excerpt
from anvil_serving.errors import Failure
from anvil_serving.eval.benchmark.generator import Generator
from anvil_serving.eval.benchmark.job import Job
from anvil_serving.eval.benchmark.prompts import Author
from anvil_serving.eval.benchmark.result import Calibration

_TRIES = 3
_ROUNDS = 4
_REJECTED = ("http_400", "http_422")
_NOT_FINISHED_ON_PURPOSE = (None, "empty", "canary")
_HOPELESS = {
    "connect": "Check the URL, and that the server is running.",
    **dict.fromkeys(("http_401", "http_403"), "Check the key: with --url, it is given by --api-key-env."),
    **dict.fromkeys(("http_404", "http_405"), "Check the URL, the model's name and --api."),
    **dict.fromkeys(_REJECTED, "Check the model's name, --api and --extra-body."),
}


@dataclass(frozen=True)
class _Trial:
    tokens: int | None
    failure: str | None
    message: str


@dataclass(frozen=True)
class Calibrated:
    author: Author
    calibration: Calibration
    overhead: int | None
    """The tokens of the shortest prompt: the chat template, the task and the tags."""
    warnings: tuple[str, ...] = ()


def calibrate(author: Author, generator: Generator) -> Calibrated:
    """Raises `Failure` if the server turns away even the plainest request: there is then nothing to measure."""
    workload = author.chosen.workload
    author, first = _accepted_fields(replace(author, words=author.fewest_words), generator)
    if first.failure in _HOPELESS:
        raise Failure(
            "server_unreachable" if first.failure == "connect" else "request_rejected",
            f"{author.endpoint.url} did not take a request for {author.endpoint.model}.",
            cause=f"{first.failure.replace('http_', 'HTTP ')}: {first.message}",
            next=_HOPELESS[first.failure],
        )
    tokens, warnings = None, []
    if workload.input_tokens and first.tokens:
        author, tokens = _fit(author, first.tokens, workload.input_tokens, generator)
    elif workload.input_tokens:
        author = replace(author, words=max(workload.input_tokens, author.fewest_words))
        why = f"a first request failed ({first.message})" if first.failure else "the server does not count tokens"
        warnings.append(f"Prompt lengths are not calibrated, because {why}. One word stands for one token.")
    calibration = Calibration(
        ignore_eos=author.ignore_eos,
        usage=first.tokens is not None,
        words=author.words if workload.input_tokens else None,
        input_tokens=tokens,
    )
    return Calibrated(author, calibration, first.tokens if workload.input_tokens else None, tuple(warnings))


def _accepted_fields(author: Author, generator: Generator) -> tuple[Author, _Trial]:
    """Strict servers, and routers in front of lenient ones, refuse a field that they do not know."""
    fixed = author.chosen.workload.fixed_output
    for ignore_eos, usage in dict.fromkeys([(fixed, True), (False, True), (False, False)]):
        author = replace(author, ignore_eos=ignore_eos, usage=usage)
        trial = _try(author, generator)
        if trial.failure not in _REJECTED:
            break
    return author, trial


def _fit(author: Author, shortest: int, target: int, generator: Generator) -> tuple[Author, int | None]:
    """Newton's method on the server's own counts. The first step is short, so that none overshoots the context."""
    counts = {author.words: shortest}
    words = author.words + min(max((target - shortest) // 2, 1), 1024)
    for _ in range(_ROUNDS if target > shortest else 0):
        tokens = _try(replace(author, words=words), generator).tokens
        if tokens is None or tokens <= shortest:
            return replace(
                author, words=max(words, author.words + target - shortest) if len(counts) == 1 else words
            ), None
        counts[words] = tokens
        words += round((target - tokens) * (words - author.words) / (tokens - shortest))
        words = min(max(words, author.words), 8 * target)
        if words in counts or abs(tokens - target) <= target / 1000:
            break
    best = min(counts, key=lambda tried: abs(counts[tried] - target))
    return replace(author, words=best), counts[best]


def _try(author: Author, generator: Generator) -> _Trial:
    workload = author.chosen.workload
    # One of a dataset's conversations may be refused for what it holds, which would say nothing of the server.
    plain = replace(author, chosen=replace(author.chosen, dataset=None))
    trial = _Trial(None, "interrupted", "interrupted")
    for _ in range(0 if generator.interrupted else _TRIES):
        job = Job(plain.prompts(1, max_tokens=2), 1, workload.timeout, workload.stall, requests=1, trial=True)
        outcome = generator.run(job)
        if not outcome.rows:
            break
        row = outcome.rows[0]
        if row.failure in _NOT_FINISHED_ON_PURPOSE:
            return _Trial(row.input_tokens, None, "")
        trial = _Trial(None, row.failure, explain(outcome.tally.errors[row.failure or ""], author.endpoint.api_key))
        if row.failure in (*_HOPELESS, "timeout", "stalled", "interrupted"):
            break
    return trial


def explain(message: str, api_key: str | None) -> str:
    """A server's words, fit to be shown and kept."""
    return excerpt(blanked(error_message(message), api_key), 300)
