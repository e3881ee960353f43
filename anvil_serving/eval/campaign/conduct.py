"""`eval campaign`, from an approval to a restored host and a report."""

import time
from dataclasses import dataclass

from anvil_serving.errors import AnvilError
from anvil_serving.eval.campaign.folder import REPORT_NAME, Folder
from anvil_serving.eval.campaign.outlook import Outlook
from anvil_serving.eval.campaign.record import Restoration, Sitting
from anvil_serving.eval.campaign.visits import Visits
from anvil_serving.eval.compare.comparison import compare
from anvil_serving.eval.compare.findings import Comparison
from anvil_serving.eval.evidence.writing import write_derived
from anvil_serving.eval.report.publish import render
from anvil_serving.mode.excursion import Excursion, excursion, restoration_of
from anvil_serving.mode.gate import Approval
from anvil_serving.mode.host import Host
from anvil_serving.mode.outcome import Outcome
from anvil_serving.values import timestamp


@dataclass(frozen=True)
class Ending:
    restoration: Outcome
    stopped_by: AnvilError | None
    """Why it ended early, or has no report."""
    comparison: Comparison | None


def restored(outcome: Outcome) -> bool:
    """A return that was rolled back has left the last arm serving."""
    return outcome.outcome in ("verified", "unchanged")


def conduct(outlook: Outlook, approval: Approval, command: str) -> Ending:
    """Raises only while nothing has changed."""
    host, folder = outlook.host, outlook.folder
    trip, stopped_by = None, None
    try:
        with excursion(host, outlook.modes, outlook.terms, approval, command) as trip:
            _begin(folder, host, trip)
            Visits(outlook.campaign, folder, host, trip).run()
    except (KeyboardInterrupt, AnvilError) as error:
        if trip is None or trip.restoration is None:
            raise
        stopped_by = error if isinstance(error, AnvilError) else _interruption(error)
    assert trip and trip.restoration
    try:
        _note_restoration(folder, trip, trip.restoration)
        return Ending(trip.restoration, stopped_by, _write_report(folder))
    except AnvilError as error:
        return Ending(trip.restoration, stopped_by or error, None)


def close(folder: Folder, host: Host) -> Comparison:
    """For a campaign that has no visit left to make."""
    _complete_record(folder, host)
    folder.update(finished=True)
    return _write_report(folder)


def _write_report(folder: Folder) -> Comparison:
    evidence, path = folder.evidence(), folder.path / REPORT_NAME
    write_derived(path, render(evidence, path), evidence.paths)
    return compare(evidence)


def _complete_record(folder: Folder, host: Host) -> None:
    """A campaign that was killed could not note its return. The ledger has it."""
    last = folder.record.sittings[-1] if folder.record.sittings else None
    if last and last.excursion and not last.restoration and (back := restoration_of(host, last.excursion)):
        verified = back.outcome == "verified"
        proof = Restoration(mode=back.mode, transition=back.transition, verified=verified, checks=back.checks)
        folder.amend_sitting(last.model_copy(update={"restoration": proof}))


def _begin(folder: Folder, host: Host, trip: Excursion) -> None:
    _complete_record(folder, host)
    itinerary = trip.itinerary
    sitting = Sitting(
        plan_id=itinerary.plan_id, started=timestamp(time.time()), mode=itinerary.start, excursion=trip.id
    )
    folder.update(sittings=(*folder.record.sittings, sitting), finished=False)


def _note_restoration(folder: Folder, trip: Excursion, outcome: Outcome) -> None:
    if folder.record.sittings and (sitting := folder.record.sittings[-1]).excursion == trip.id:
        verified, checks = restored(outcome), tuple(outcome.checks)
        proof = Restoration(mode=sitting.mode, transition=outcome.transition, verified=verified, checks=checks)
        folder.amend_sitting(sitting.model_copy(update={"restoration": proof}))


def _interruption(error: KeyboardInterrupt) -> AnvilError:
    return AnvilError("interrupted", f"It was interrupted by {str(error) or 'a signal'}.")
