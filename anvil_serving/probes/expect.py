"""A serve's `expect`: what the engine really gives, against what the recipe asks for."""

from dataclasses import dataclass

from anvil_serving.engines.call import excerpt
from anvil_serving.engines.logs import plain
from anvil_serving.engines.protocol import Facts
from anvil_serving.engines.table import engine_for
from anvil_serving.probes.accept import Probe
from anvil_serving.probes.admission import measure_admission
from anvil_serving.probes.endpoint import Endpoint
from anvil_serving.progress import Progress
from anvil_serving.recipe.models import Expect, LogExpectation
from anvil_serving.values import Check


@dataclass(frozen=True)
class Examination:
    checks: list[Check]
    admission: int | None
    """The limit, where one is published or was reached. A serve that ran all that it was sent has shown none."""
    context: int | None
    facts: Facts


def examine(endpoint: Endpoint, expect: Expect, log: str, progress: Progress, probe: Probe = "chat") -> Examination:
    log = plain(log)
    facts = engine_for(endpoint.engine).facts(endpoint.url, endpoint.api_key, log)
    admission, checks = facts.admission, _log_checks(expect.log, log)
    if expect.context:
        checks.insert(0, _context(endpoint, expect.context, facts, log))
    if wanted := expect.concurrency:
        if admission is None:
            check, admission = _measured(endpoint, wanted, facts, log, probe, progress)
        else:
            check = _concurrency(endpoint, wanted, admission, facts, log)
        checks.insert(0, check)
    return Examination(checks, admission, facts.context, facts)


def _sentence(numbers: str, reason: str | None, remedy: str | None) -> str:
    return numbers + (f": {reason}" if reason else "") + (f"; {remedy}" if remedy else "")


def _concurrency(endpoint: Endpoint, wanted: int, effective: int, facts: Facts, log: str, how: str = "") -> Check:
    detail = f"{wanted} wanted, {effective} effective{how}"
    if effective < wanted:
        detail = _sentence(detail, facts.reason, engine_for(endpoint.engine).enough_admission(wanted, facts, log))
    return Check(name="expect.concurrency", ok=effective >= wanted, detail=detail)


def _measured(
    endpoint: Endpoint, wanted: int, facts: Facts, log: str, probe: Probe, progress: Progress
) -> tuple[Check, int | None]:
    def unknown(why: str | None) -> tuple[Check, None]:
        detail = f"{wanted} wanted, but the engine does not publish its admission, and measuring it failed: {why}"
        return Check(name="expect.concurrency", ok=False, detail=detail), None

    if not isinstance(probe, str) or probe == "embeddings":
        return unknown("this serve streams no tokens")
    # One more than is wanted tells a limit of exactly that many from a higher one.
    progress.status(f"measuring admission with {wanted + 1} streams")
    found = measure_admission(endpoint, wanted + 1, probe=probe, context=facts.context)
    if not found.peak:
        return unknown(found.problem or "no stream produced a token")
    if found.peak > wanted:
        return _concurrency(endpoint, wanted, found.peak, facts, log, " or more (measured)"), None
    how = f" (measured: {found.peak} of {found.streams} streams produced tokens at once"
    how += ", but its answers were too short to be sure" if found.brief else ""
    how += f"; {found.problem})" if found.problem else ")"
    return _concurrency(endpoint, wanted, found.peak, facts, log, how), None if found.brief else found.peak


def _context(endpoint: Endpoint, wanted: int, facts: Facts, log: str) -> Check:
    if facts.context is None:
        hint = "; set the serve's `engine`, or use `expect.log`" if endpoint.engine == "openai" else ""
        detail = f"{wanted} tokens wanted, but the engine does not publish its context length{hint}"
        return Check(name="expect.context", ok=False, detail=detail)
    detail = f"{wanted} tokens wanted, {facts.context} effective"
    if facts.context < wanted:
        detail = _sentence(detail, facts.context_reason, engine_for(endpoint.engine).enough_context(wanted, facts, log))
    return Check(name="expect.context", ok=facts.context >= wanted, detail=detail)


def _log_checks(expected: LogExpectation, log: str) -> list[Check]:
    checks = []
    for wanted, texts in ((True, expected.present), (False, expected.absent)):
        for text in texts:
            at = log.find(text)
            detail = f"{text!r} is not in the log"
            if at >= 0:
                number = log.count("\n", 0, at) + 1
                line = log[max(log.rfind("\n", 0, at) + 1, at - 80) :].partition("\n")[0]
                detail = f"{text!r} is in line {number} of the log: {excerpt(line, 200)}"
            name = "expect.log.present" if wanted else "expect.log.absent"
            checks.append(Check(name=name, ok=(at >= 0) == wanted, detail=detail))
    return checks
