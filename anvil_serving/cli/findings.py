"""How `doctor` and `gpu probe` end."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from anvil_serving.cli.output import finish, say
from anvil_serving.errors import Exit

if TYPE_CHECKING:
    from anvil_serving.eval.finding import Finding


def finish_with_findings(
    as_json: bool, findings: Sequence["Finding"], code: str, more: Mapping[str, object] = {}, footer: str = ""
) -> NoReturn:
    """`code` is the error's, should any have failed."""
    failed = [finding.name for finding in findings if not finding.ok]
    verdict = f"{len(failed)} of {len(findings)} checks failed: {', '.join(failed)}." if failed else "No fault found."
    document = {"ok": not failed, **more, "checks": [finding.model_dump(mode="json") for finding in findings]}
    if failed:
        document["error"] = {"code": code, "message": verdict}

    def render() -> None:
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            word, colour = (
                ("FAIL", "red") if not finding.ok else ("warn", "yellow") if finding.warning else ("ok", None)
            )
            say(f"{word:<6}{finding.name:<{width}}  {' '.join(finding.detail.split())}", colour)
            if finding.fix:
                say(f"{'':<{width + 8}}Fix: {finding.fix}")
        say(f"\n{verdict} {footer}".rstrip(), "red" if failed else "green")

    finish(as_json, document, render, Exit.VERDICT if failed else Exit.OK)
