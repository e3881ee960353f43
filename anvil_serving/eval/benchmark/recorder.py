"""Turning answers into records. It waits for a quiet moment, so that a stream's next request does not wait for it."""

from collections import Counter, deque
from operator import sub

from anvil_serving.eval.benchmark.job import Row, Tally
from anvil_serving.probes.stream import Answer, Usage

_MOST_EXACT_GAPS = 8192


class Recorder:
    def __init__(self, tally: Tally) -> None:
        self.chunks = 0
        """Of all the answers that it has been given."""
        self._tally = tally
        self._waiting: deque[tuple[int, int, Answer]] = deque()
        self._rows: list[Row] = []
        self._gaps: Counter[int] = Counter()

    def add(self, tag: int, start: int, answer: Answer) -> None:
        self.chunks += len(answer.stamps)
        self._waiting.append((tag, start, answer))

    def work(self) -> None:
        """A part of what waits: streams tend to end together."""
        for _ in range(min(len(self._waiting), 8 + len(self._waiting) // 8)):
            self._record(*self._waiting.popleft())

    def finish(self) -> None:
        while self._waiting:
            self.work()
        self._round_gaps()

    def take_rows(self) -> list[Row]:
        rows, self._rows = self._rows, []
        return rows

    def _record(self, tag: int, start: int, answer: Answer) -> None:
        def since(moment: int) -> int | None:
            return max(moment - start, 0) // 1000 if moment else None

        stamps, usage = answer.stamps, answer.usage or Usage()
        gaps = [gap // 1000 for gap in map(sub, stamps[1:], stamps)]
        if answer.failure:
            self._tally.errors.setdefault(answer.failure, answer.message)
        else:
            self._gaps.update(gaps)
            if len(self._gaps) > _MOST_EXACT_GAPS:
                self._round_gaps()
        row = Row(
            prompt=tag,
            start_us=(start - self._tally.start.monotonic_ns) // 1000,
            sent_us=since(answer.sent) or 0,
            ttft_us=since(stamps[0]) if stamps else None,
            ttfat_us=since(answer.answered),
            # The token that stops an answer is counted and has no text: it came with the finish reason.
            last_token_us=since(max(stamps[-1], answer.finished)) if stamps else None,
            e2e_us=since(answer.ended) or 0,
            longest_gap_us=max(gaps, default=None),
            chunks=len(stamps),
            input_tokens=usage.prompt_tokens or None,
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            output_tokens=usage.completion_tokens or None,
            finish_reason=answer.finish_reason,
            failure=answer.failure,
            serve=answer.serve,
        )
        self._rows.append(row)

    def _round_gaps(self) -> None:
        for gap, times in self._gaps.items():
            self._tally.gaps_us[three_digits(gap)] += times
        self._gaps.clear()


def three_digits(number: int) -> int:
    return round(number, 3 - len(str(number)))
