"""How a campaign ended: what became of each arm, what is serving now, and where the evidence is."""

from typing import NoReturn

from anvil_serving.cli.comparison import show_answer
from anvil_serving.cli.gate import typed_command
from anvil_serving.cli.output import error_document, finish, say, show_checks, show_error
from anvil_serving.errors import AnvilError, Exit
from anvil_serving.eval.campaign.conduct import Ending, restored
from anvil_serving.eval.campaign.folder import REPORT_NAME, Folder
from anvil_serving.eval.campaign.outlook import Outlook
from anvil_serving.eval.campaign.record import ArmRecord, CampaignRecord
from anvil_serving.eval.compare.findings import Comparison


def finish_campaign(folder: Folder, ending: Ending, as_json: bool) -> NoReturn:
    back, (code, error) = ending.restoration, _verdict(folder.record, ending)
    document = {
        "transition": back.transition,
        "outcome": {Exit.UNFINISHED: "unfinished", Exit.ROLLED_BACK: "rolled_back"}.get(code, "verified"),
        "mode": back.mode,
        "checks": [check.model_dump() for check in back.checks],
        **_findings(folder, ending.comparison),
        **({"error": error_document(error)} if error else {}),
    }

    def render() -> None:
        _show_findings(folder, ending.comparison)
        show_checks(back.checks)
        if error:
            show_error(error)
        else:
            say(f"The campaign has finished: {back.now}.", "green", bold=True)

    finish(as_json, document, render, code)


def finish_idle(outlook: Outlook, comparison: Comparison | None, as_json: bool) -> NoReturn:
    """`--resume` with nothing left to do. A script that previews first gets the keys that it reads."""
    mode = outlook.host.history.state().name
    preview: dict[str, object] = {key: [] for key in ("checks", "steps", "rollback", "interrupts")}
    preview |= {"plan_id": outlook.campaign.digest[7:19], "from": mode or "idle", "to": mode or "idle"}
    document = {**preview, "transition": None, "outcome": "unchanged", "mode": mode}

    def render() -> None:
        _show_findings(outlook.folder, comparison)
        say("Nothing to do: every visit has been made.", "green", bold=True)

    finish(as_json, document | _findings(outlook.folder, comparison), render)


def _verdict(record: CampaignRecord, ending: Ending) -> tuple[Exit, AnvilError | None]:
    back, stop = ending.restoration, ending.stopped_by
    if not restored(back):
        faults = [text for fault in (back.fault, back.obstacle) if fault for text in (fault.message, fault.cause)]
        cause = "\n".join(str(text) for text in (stop, *faults) if text)
        message = "The mode from before the campaign is not back and verified."
        error = AnvilError("unfinished", message, cause=cause, now=back.now, next="anvil-serving mode recover")
        return Exit.UNFINISHED, error
    if stop:
        resume = typed_command().replace(" --resume", "") + " --resume"
        message = f"The campaign has stopped. {stop.message}"
        return Exit.ROLLED_BACK, AnvilError(stop.code, message, cause=stop.cause, now=back.now, next=resume)
    if all(arm.rejected for arm in record.arms):
        return Exit.VERDICT, AnvilError("all_rejected", "Every arm was rejected.", now=back.now)
    return Exit.OK, None


def _findings(folder: Folder, comparison: Comparison | None) -> dict[str, object]:
    return {
        "finished": folder.record.finished,
        "arms": [_arm(arm, folder.record) for arm in folder.record.arms],
        "finalists": folder.record.finalists,
        "output": str(folder.path),
        "report": str(folder.path / REPORT_NAME) if comparison else None,
        "comparison": comparison.model_dump(mode="json") if comparison else None,
    }


def _arm(arm: ArmRecord, record: CampaignRecord) -> dict[str, object]:
    visits = sum(visit.arm == arm.name and visit.outcome == "measured" for visit in record.visits)
    status = "rejected" if arm.rejected else "measured" if visits else "pending"
    rejection = arm.rejected.model_dump() if arm.rejected else {"stage": None, "cause": None}
    return {"name": arm.name, "status": status, "visits": visits, **rejection}


def _show_findings(folder: Folder, comparison: Comparison | None) -> None:
    if comparison:
        say()
        show_answer(comparison)
        say(f"\nReport: {folder.path / REPORT_NAME}\n")
