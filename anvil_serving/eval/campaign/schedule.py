"""The order of a campaign's visits. What comes next follows from the record alone, so `--resume` needs no more."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from anvil_serving.eval.campaign.file import Campaign
from anvil_serving.eval.campaign.record import CampaignRecord, Phase


class Turn(NamedTuple):
    arm: str
    phase: Phase
    repeat: int


def interleaved(arms: Sequence[str], phase: Phase, repeats: int) -> Iterator[Turn]:
    """Every arm once in each round. A round starts one arm later than the last, unless that arm has just run."""
    for number in range(repeats if arms else 0):
        start = number % len(arms) if len(arms) > 2 else 0
        yield from (Turn(arm, phase, number + 1) for arm in (*arms[start:], *arms[:start]))


def with_controls(campaign: Campaign, finalists: Sequence[str]) -> list[str]:
    wanted = {campaign.control, *finalists, *(campaign.arms[name].control for name in finalists)}
    return [name for name in campaign.arms if name in wanted]


def screening(campaign: Campaign, record: CampaignRecord) -> list[Turn]:
    return _left(interleaved(list(campaign.arms), "screen", campaign.file.repeats.screen), record)


def finals(campaign: Campaign, record: CampaignRecord, finalists: Sequence[str]) -> list[Turn]:
    repeats = campaign.file.repeats.headline if campaign.headline else 0
    headline = interleaved(with_controls(campaign, finalists), "headline", repeats)
    return _left(headline, record)


def closing(campaign: Campaign, record: CampaignRecord) -> list[Turn]:
    """The control once more, to show how far the host has drifted."""
    return _left([Turn(campaign.control, "drift", 1)], record)


def _left(turns: Iterable[Turn], record: CampaignRecord) -> list[Turn]:
    done = {Turn(visit.arm, visit.phase, visit.repeat) for visit in record.visits if visit.outcome == "measured"}
    rejected = {arm.name for arm in record.arms if arm.rejected}
    return [turn for turn in turns if turn not in done and turn.arm not in rejected]
