"""`eval preflight`: qualify the current mode, or any server, before its numbers are believed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from anvil_serving.errors import InfrastructureFailure, InvalidInput, Refused
from anvil_serving.home import Home
from anvil_serving.probes.address import endpoint_at
from anvil_serving.probes.evidence import Control, encoded, write_new
from anvil_serving.probes.qualify import Backend, Candidate, Qualification, run_checks
from anvil_serving.progress import Progress
from anvil_serving.recipe.preflight import PreflightSettings

if TYPE_CHECKING:
    from anvil_serving.mode.subject import Subject


@dataclass(frozen=True)
class Request:
    """What the operator typed."""

    settings: Mapping[str, object]
    """Keys of the `preflight` block, which replace the recipe's."""
    url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    route: str | None = None
    serve: str | None = None
    control: Path | None = None
    output: Path | None = None


def preflight(request: Request, home: Home, progress: Progress) -> Qualification:
    _check_aim(request)
    settings = _overridden(PreflightSettings(), request.settings)
    control = Control(request.control) if request.control else None
    if request.output:
        _check_output(request.output)
    if request.url is not None:
        endpoint = endpoint_at(request.url, request.model, request.api_key_env)
        qualification = run_checks(Candidate(endpoint, [Backend(endpoint)]), settings, home, progress, control)
    else:
        from anvil_serving.mode.subject import hold_subject

        with hold_subject(home, request.route, request.serve, "eval preflight", progress) as subject:
            settings = _overridden(subject.mode.preflight, request.settings)
            qualification = run_preflight(subject, settings, home, progress, control)
    if request.output:
        _copy(qualification, request.output)
    return qualification


def run_preflight(
    subject: "Subject", settings: PreflightSettings, home: Home, progress: Progress, control: Control | None = None
) -> Qualification:
    """Check a held mode, keep the evidence in the home, and note the verdict in the ledger."""
    for serve in (held.instance.serve for held in subject.serves):
        if serve.probe not in ("chat", "completions"):
            raise Refused(
                "not_a_chat_serve",
                f"Preflight checks chat models, and {serve.name} is not one.",
                next="Name another with --serve or --route.",
            )
    candidate = Candidate(
        subject.endpoint,
        [Backend(held.endpoint, held.instance.serve, subject.log(held), held.admission) for held in subject.serves],
        subject.mode.name,
        subject.transition,
        subject.route,
        changes=subject.changes,
        record=lambda qualification: subject.record("preflight", qualification.record),
    )
    earlier = subject.recorded("preflight")
    qualification = run_checks(candidate, settings, home, progress, control)
    passed = {check.name for check in qualification.checks if check.ok}
    for record in earlier:
        failed = record.get("failed")
        if isinstance(failed, list) and (mended := [str(name) for name in failed if name in passed]):
            progress.note(f"These same serves failed {', '.join(mended)} before: {record.get('path')}")
    return qualification


def _check_aim(request: Request) -> None:
    aims = {"--url": request.url, "--route": request.route, "--serve": request.serve}
    if len(given := [flag for flag, value in aims.items() if value is not None]) > 1:
        raise InvalidInput("usage", f"Give only one of {' and '.join(given)}.")
    if request.url is None and (request.model is not None or request.api_key_env is not None):
        raise InvalidInput("usage", "--model and --api-key-env go with --url. A mode's recipe names its own.")


def _overridden(settings: PreflightSettings, given: Mapping[str, object]) -> PreflightSettings:
    try:
        return PreflightSettings.model_validate({**settings.model_dump(), **given})
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise InvalidInput("usage", f"{flag}: {first['msg'].removeprefix('Value error, ')}.") from error


def _check_output(path: Path) -> None:
    """Before the run, so that no time is spent on a result that has nowhere to go."""
    if os.path.lexists(path):
        raise InvalidInput(
            "output_exists", f"{path} exists, and evidence is never replaced.", next="Give --output another name."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        raise InvalidInput("output_unwritable", f"Cannot write {path}: {error.strerror}.") from error


def _copy(qualification: Qualification, path: Path) -> None:
    try:
        write_new(path, encoded(qualification.result), 0o644)
    except InfrastructureFailure as error:
        error.now = f"The evidence is in {qualification.path}"
        raise
