"""The order of a campaign's visits. What comes next follows from the record alone, so `--resume` needs no more."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anvil_serving.eval.campaign.file import Campaign
from anvil_serving.eval.campaign.record import CampaignRecord, Phase


class Turn(NamedTuple):
    arm: str
    phase: Phase
    repeat: int


def interleaved(arms: Sequence[str], phase: Phase, repeats: int) -> Iterator[Turn]:
    """Every arm once in each round, and each round starts one arm later, so that none always follows the same one."""
    for number in range(repeats if arms else 0):
        start = number % len(arms)
        yield from (Turn(arm, phase, number + 1) for arm in (*arms[start:], *arms[:start]))


def with_controls(campaign: Campaign, finalists: Sequence[str]) -> list[str]:
    wanted = {campaign.control, *finalists, *(campaign.arms[name].control for name in finalists)}
    return [name for name in campaign.arms if name in wanted]


def screening(campaign: Campaign, record: CampaignRecord) -> list[Turn]:
    return _left(interleaved(list(campaign.arms), "screen", campaign.file.repeats.screen), record)


def finals(campaign: Campaign, record: CampaignRecord, finalists: Sequence[str]) -> list[Turn]:
    """The headline workloads, then the control once more."""
    repeats = campaign.file.repeats.headline if campaign.headline else 0
    headline = interleaved(with_controls(campaign, finalists), "headline", repeats)
    return _left(headline, record) + _left(iter([Turn(campaign.control, "drift", 1)]), record)


def requeued(record: CampaignRecord) -> Counter[Turn]:
    return Counter(Turn(visit.arm, visit.phase, visit.repeat) for visit in record.visits if visit.outcome == "requeued")


def _left(turns: Iterator[Turn], record: CampaignRecord) -> list[Turn]:
    """A turn that the infrastructure spoilt goes to the end of its phase."""
    done = {Turn(visit.arm, visit.phase, visit.repeat) for visit in record.visits if visit.outcome == "measured"}
    rejected = {arm.name for arm in record.arms if arm.rejected}
    spoilt = requeued(record)
    return sorted((turn for turn in turns if turn not in done and turn.arm not in rejected), key=spoilt.__getitem__)
