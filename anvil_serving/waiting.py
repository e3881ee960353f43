"""Waiting for a condition, always with a deadline."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(condition: Callable[[], T], timeout: float, every: float = 0.05) -> T:
    """The first truthy result of `condition`, or its last result once `timeout` seconds have passed."""
    from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed

    return Retrying(
        retry=retry_if_not_result(bool),
        stop=stop_after_delay(timeout),
        wait=wait_fixed(every),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(condition)
