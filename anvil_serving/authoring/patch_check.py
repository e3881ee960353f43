"""`recipe patch --check`: every patch tried against its image, with nothing started."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil_serving.authoring.patch_review import Review, outside, review
from anvil_serving.authoring.workbench import workbench
from anvil_serving.errors import InvalidInput
from anvil_serving.progress import Progress
from anvil_serving.recipe.load import load_recipe
from anvil_serving.recipe.nodes import suggestion
from anvil_serving.recipe.resolved import Mode, ResolvedServe
from anvil_serving.runtimes.docker.daemon import Daemon
from anvil_serving.runtimes.docker.patches import Trial, try_patches
from anvil_serving.values import Value


class PatchReport(Value):
    serve: str
    path: str
    ok: bool = True
    verdict: str
    detail: str | None = None
    pristine: str
    patched: str
    warnings: tuple[str, ...] = ()


def check_patches(path: Path, only: str | None, allowed: Sequence[str], progress: Progress) -> list[PatchReport]:
    loaded, daemon = load_recipe(path, require_pins=False), Daemon()
    reports: list[PatchReport] = []
    for serve in [choose_serve(loaded.mode, only)] if only else loaded.mode.serves.values():
        if serve.patches:
            with workbench(daemon, serve, progress) as bench:
                reports += judged(serve, try_patches(bench.files, serve, loaded.blobs.__getitem__), allowed)
    return reports


def judged(serve: ResolvedServe, trials: Sequence[Trial], allowed: Sequence[str]) -> Iterator[PatchReport]:
    for trial in trials:
        patch, before, after = trial.patch, trial.before, trial.after
        reviewed = review(patch.path, before.content, after.content or b"") if before and after else Review()
        failures = {
            "not allowed": outside(allowed, patch.path, before.path if before else patch.path),
            "mismatch": trial.problem and str(trial.problem),
            "does not compile": reviewed.error,
        }
        verdict, detail = next(((name, why) for name, why in failures.items() if why), (trial.verdict, None))
        yield PatchReport(
            serve=serve.name,
            path=patch.path,
            ok=detail is None,
            verdict=verdict,
            detail=detail,
            pristine=patch.pristine,
            patched=patch.patched,
            warnings=reviewed.warnings,
        )


def choose_serve(mode: Mode, name: str | None) -> ResolvedServe:
    containers = {serve.name: serve for serve in mode.serves.values() if serve.image}
    if not containers:
        raise InvalidInput("no_image", f"No serve of {mode.name} runs an image, so there is nothing to patch.")
    if name is None and len(containers) > 1:
        raise InvalidInput("usage", f"{mode.name} has several serves.", next=f"Add --serve {' or '.join(containers)}.")
    if name is not None and name not in containers:
        raise InvalidInput("no_such_serve", f"No serve `{name}` runs an image; {suggestion(name, containers)}")
    return containers[name or next(iter(containers))]
