"""A campaign's plan, for the operator who must approve it."""

from typing import NoReturn

from anvil_serving.cli.gate import applying_command, typed_command
from anvil_serving.cli.output import error_document, finish, say, show_checks, show_error, table
from anvil_serving.errors import Exit
from anvil_serving.eval.campaign import outlook as assumed
from anvil_serving.eval.campaign.outlook import Leg, Outlook
from anvil_serving.mode.change import record_refusal
from anvil_serving.mode.plan import summary
from anvil_serving.mode.proposal import refusal_for
from anvil_serving.mode.prove import downloads
from anvil_serving.recipe.diff import differences
from anvil_serving.units import format_duration, format_size
from anvil_serving.values import Check, failed, warned


class CampaignReview:
    def __init__(self, outlook: Outlook) -> None:
        self.outlook, self.itinerary, self.arms = outlook, outlook.itinerary, outlook.campaign.arms
        self.checks = [*self.itinerary.checks, *self._arm_checks()]
        if not outlook.legs:
            self.checks.append(failed("arms", "none of them can be entered"))
        self.refusal = refusal_for("the campaign", tuple(self.checks))
        wanted = (each for arm in self.itinerary.arms.values() for each in downloads(outlook.host, arm.plan))
        self.downloads = list(dict.fromkeys(wanted))
        self.seconds = sum(leg.seconds for leg in outlook.legs)

    def _arm_checks(self) -> list[Check]:
        """An arm's failed check rejects that arm, and blocks nothing. A warning that several share is given once."""
        found: dict[tuple[str, str], list[str]] = {}
        for name, proposal in self.itinerary.arms.items():
            for check in (*proposal.checks, *(warned("recipe", text) for text in self.arms[name].loaded.warnings)):
                if check.warning or not check.ok:
                    detail = check.detail if check.ok else f"will be rejected: {check.detail}"
                    found.setdefault((check.name, detail), []).append(name)
        return [warned(f"{', '.join(arms)}: {name}", detail) for (name, detail), arms in found.items()]

    def finish(self, as_json: bool) -> NoReturn:
        document = self._document()
        if self.refusal:
            record_refusal(self.outlook.host, f"{typed_command()} --preview", self.refusal)
            document["error"] = error_document(self.refusal)

        def render() -> None:
            self.show()
            say()
            if self.refusal:
                show_error(self.refusal)
            else:
                say(f"To run it: {applying_command(self.itinerary.plan_id, self.itinerary.interrupts)}", bold=True)

        finish(as_json, document, render, Exit.REFUSED if self.refusal else Exit.OK)

    def _document(self) -> dict[str, object]:
        itinerary, legs = self.itinerary, self.outlook.legs
        rehearsals = [{"action": "rehearse", "target": name} for name, arm in itinerary.arms.items() if not arm.refusal]
        return {
            "plan_id": itinerary.plan_id,
            "from": itinerary.start,
            "to": itinerary.start,
            "arms": [
                {"name": name, "control": arm.control, "aliases": list(arm.loaded.mode.routes)}
                for name, arm in self.arms.items()
            ],
            "downloads": [download.model_dump() for download in self.downloads],
            "checks": [check.model_dump() for check in self.checks],
            "steps": [*rehearsals, *({"action": leg.plan.request.command, "target": leg.destination} for leg in legs)],
            "transitions": [
                {
                    "from": leg.origin,
                    "to": leg.destination,
                    "purpose": leg.purpose,
                    "expected_s": round(leg.seconds, 1),
                    "steps": [summary(step) for step in leg.plan.steps],
                }
                for leg in legs
            ],
            "rollback": [summary(step) for leg in legs[-1:] for step in leg.plan.steps],
            "interrupts": itinerary.interrupts,
            "interruptions": [interruption.model_dump() for interruption in itinerary.interruptions],
            "expected_s": round(self.seconds, 1),
        }

    def show(self) -> None:
        itinerary, file = self.itinerary, self.outlook.campaign.file
        say(f"Plan {itinerary.plan_id}: campaign {file.name}, from {itinerary.start} and back", bold=True)
        self._show_arms()
        say(f"\nFirst, while {itinerary.start} is untouched", bold=True)
        say("  each arm is pulled, fetched, created and patch-checked")
        for download in self.downloads:
            say(f"  {download.name} ({format_size(download.size) if download.size else 'size not known'})")
        say("\nTransitions", bold=True)
        rows = (
            (number, f"{leg.origin} -> {leg.destination}", _acts(leg), leg.purpose, format_duration(leg.seconds))
            for number, leg in enumerate(self.outlook.legs, 1)
        )
        table(("#", "modes", "steps", "then", "time"), rows, "  ")
        if self.outlook.folder.record.finalists is None and self.outlook.campaign.headline:
            say(f"  Finalists: at most {file.finalists.top}, chosen by {file.finalists.by}.")
        say("  A rejected arm's visits are dropped. A visit that the infrastructure spoils is made once more.")
        self._show_effects()

    def _show_arms(self) -> None:
        say("\nArms", bold=True)
        for name in self.itinerary.arms:
            arm = self.arms[name]
            aliases = ", ".join(arm.loaded.mode.routes) or "no alias"
            say(f"  {name} ({f'against {arm.control}' if arm.control else 'the control'}; receives {aliases})")
            for each in differences(self.arms[arm.control].loaded.mode, arm.loaded.mode) if arm.control else ():
                say(f"      {each.path}: {each.old or 'unset'} -> {each.new or 'unset'}", "yellow")

    def _show_effects(self) -> None:
        say("\nInterrupts, until the campaign ends at the latest", bold=True)
        for each in self.itinerary.interruptions:
            say(f"  ! {each.kind} {each.name} {each.detail}", "yellow")
        if not self.itinerary.interruptions:
            say("  nothing")
        if self.checks:
            say("\nChecks", bold=True)
            show_checks(self.checks)
        say(
            f"\nExpected time: about {format_duration(self.seconds)}" + ", and the downloads" * bool(self.downloads),
            bold=True,
        )
        if any(leg.guessed for leg in self.outlook.legs):
            say(
                f"  This assumes {format_duration(assumed.ASSUMED_START_S)} for a serve that has never started here, "
                f"{assumed.ASSUMED_CHECK_S}s a check, and {assumed.ASSUMED_DECODE_TOKENS_PER_S} tokens/s a stream."
            )


def _acts(leg: Leg) -> str:
    """The steps that an operator would notice."""
    steps = (step for step in leg.plan.steps if step.action in ("stop", "start", "switch"))
    return ", ".join(f"{step.action} {step.target}" for step in steps) or "keep running"
