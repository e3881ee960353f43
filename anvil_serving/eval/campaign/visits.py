"""A campaign from its first download to its last measurement. Leaving and returning are the excursion's."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from anvil_serving.errors import AnvilError, InfrastructureFailure
from anvil_serving.eval.benchmark.run import run_capacity
from anvil_serving.eval.benchmark.workload import Chosen
from anvil_serving.eval.campaign import schedule
from anvil_serving.eval.campaign.file import Campaign, Candidate
from anvil_serving.eval.campaign.finalists import choose_finalists
from anvil_serving.eval.campaign.folder import Folder
from anvil_serving.eval.campaign.record import Rejection, Stage, Visit
from anvil_serving.eval.campaign.schedule import Turn
from anvil_serving.eval.preflight import run_preflight
from anvil_serving.mode.excursion import Excursion
from anvil_serving.mode.fault import Fault
from anvil_serving.mode.host import Host
from anvil_serving.mode.signals import Interrupted
from anvil_serving.mode.subject import Subject
from anvil_serving.values import timestamp

T = TypeVar("T")


class Setback(Exception):
    """An arm's turn has failed, and the campaign goes on."""

    def __init__(self, stage: Stage, cause: str) -> None:
        self.stage, self.cause = stage, cause


@dataclass(frozen=True)
class Visits:
    campaign: Campaign
    folder: Folder
    host: Host
    trip: Excursion

    def run(self) -> None:
        campaign, folder = self.campaign, self.folder
        self._each(self.trip.itinerary.arms, self._prepare, arm_of=str)
        self._take(schedule.screening(campaign, folder.record))
        if (finalists := folder.record.finalists) is None:
            rule, progress = campaign.file.finalists, self.host.progress
            finalists = choose_finalists(folder.evidence(), rule, campaign.control, progress)
            progress.phase("finalists", ", ".join(finalists) or "none")
            folder.update(finalists=finalists)
        self._take(schedule.finals(campaign, folder.record, finalists))
        self._take(schedule.closing(campaign, folder.record))
        folder.update(finished=True)

    def _take(self, turns: Iterable[Turn]) -> None:
        self._each(turns, self._visit, arm_of=lambda turn: turn.arm)

    def _each(self, work: Iterable[T], attempt: Callable[[T, bool], None], arm_of: Callable[[T], str]) -> None:
        """What the infrastructure spoilt goes to the back of the queue, once."""
        queue = deque((item, False) for item in work)
        while queue:
            item, last_chance = queue.popleft()
            if self.folder.record.arm(arm := arm_of(item)).rejected:
                continue
            try:
                attempt(item, last_chance)
            except Setback as setback:
                if _requeued(setback, last_chance):
                    self.host.progress.phase("requeue", f"{arm}: {setback.cause}")
                    queue.append((item, True))
                else:
                    self.host.progress.phase("reject", f"{arm}: {setback.cause}")
                    self.folder.reject(arm, Rejection(stage=setback.stage, cause=self._portable(setback.cause)))

    def _prepare(self, arm: str, last_chance: bool) -> None:
        if refusal := self.trip.itinerary.arms[arm].refusal:
            raise Setback("prepare", refusal.cause or refusal.message)
        self.host.progress.phase("rehearse", arm)
        _require(self.trip.rehearse(arm).fault, "prepare")

    def _visit(self, turn: Turn, last_chance: bool) -> None:
        began = time.time()
        self.host.progress.phase("arm", f"{turn.arm}: {turn.phase} {turn.repeat}")
        self.folder.add_visit(Visit(**turn._asdict(), started=timestamp(began)))
        ended: dict[str, object] = {}
        try:
            self._enter_and_measure(self.campaign.arms[turn.arm], turn)
            ended = {"outcome": "measured"}
        except Setback as setback:
            outcome = "requeued" if _requeued(setback, last_chance) else "rejected"
            ended = {"outcome": outcome, "cause": self._portable(setback.cause)}
            raise
        finally:
            self.folder.amend_visit(**ended, seconds=round(max(time.time() - began, 0.0), 3))

    def _enter_and_measure(self, arm: Candidate, turn: Turn) -> None:
        entered = self.trip.visit(arm.name)
        self.folder.amend_visit(transition=entered.transition)
        _require(entered.fault, "start")
        stage: Stage = "preflight"
        try:
            subject = self.trip.subject(arm.route, arm.serve)
            if not any(visit.arm == arm.name and visit.outcome == "measured" for visit in self.folder.record.visits):
                self._qualify(arm, subject)
            stage = "benchmark"
            for chosen in self.campaign.headline if turn.phase == "headline" else (self.campaign.screen,):
                self._measure(turn, subject, chosen)
        except AnvilError as error:
            stage = "infrastructure" if isinstance(error, InfrastructureFailure) else stage
            raise Setback(stage, self.host.vault.blank(str(error))) from error

    def _qualify(self, arm: Candidate, subject: Subject) -> None:
        qualification = run_preflight(subject, arm.loaded.mode.preflight, self.host.home, self.host.progress)
        self.folder.keep_preflight(arm.name, qualification.path)
        if not qualification.ok:
            raise Setback("preflight", qualification.summary)

    def _measure(self, turn: Turn, subject: Subject, chosen: Chosen) -> None:
        saved, visits = run_capacity(subject, chosen, self.host.home, self.host.progress), self.folder.record.visits
        earlier, workload = visits[-1].results, re.sub(r"[^A-Za-z0-9_.]+", "-", chosen.workload.name)[:60]
        name = f"results/{len(visits):03}.{len(earlier) + 1}-{turn.arm}-{workload}.json"
        self.folder.amend_visit(results=(*earlier, self.folder.keep(name, saved.path)))
        if saved.interrupted:
            raise Interrupted("a signal")
        if saved.result.void:
            raise Setback(
                "benchmark", f"It did not last through {chosen.workload.name}: {'; '.join(saved.result.void)}"
            )

    def _portable(self, text: str) -> str:
        return text.replace(str(self.host.home.path), "$ANVIL_SERVING_HOME")


def _requeued(setback: Setback, last_chance: bool) -> bool:
    return setback.stage == "infrastructure" and not last_chance


def _require(fault: Fault | None, stage: Stage) -> None:
    if fault is None:
        return
    if fault.kind in ("stuck", "bug"):
        raise AnvilError(fault.code, fault.message, cause=fault.cause)
    cause = f"{fault.message} Cause: {fault.cause}" if fault.cause else fault.message
    raise Setback("infrastructure" if fault.kind == "infrastructure" else stage, cause)
