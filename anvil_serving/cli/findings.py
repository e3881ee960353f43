"""How `doctor` and `gpu probe` end."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from anvil_serving.cli.output import finish, say, show_checks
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
        show_checks(
            finding.model_copy(update={"detail": f"{finding.detail}\nFix: {finding.fix}"}) if finding.fix else finding
            for finding in findings
        )
        say(f"\n{verdict} {footer}".rstrip(), "red" if failed else "green")

    finish(as_json, document, render, Exit.VERDICT if failed else Exit.OK)
