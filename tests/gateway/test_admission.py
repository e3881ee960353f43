from collections import Counter

import pytest

from anvil_serving.waiting import wait_for
from tests.gateway.running import serve
from tests.rigs.crowd import Crowd


def answerer(response):
    return response.headers["X-Anvil-Serve"]


def busy(standin):
    server = standin()
    server.answer = server.when_told
    return server


def test_a_request_goes_to_the_replica_with_the_fewest_in_flight(router, standin):
    slow, fast = busy(standin), standin()
    router.route(serve(slow, "slow"), serve(fast, "fast"))
    stuck = router.later()
    assert wait_for(lambda: slow.seen, 30)
    assert {answerer(router.chat()) for _ in range(6)} == {"fast"}
    slow.go_on.set()
    assert answerer(stuck.result()) == "slow"
    assert Counter(answerer(router.chat()) for _ in range(6)) == {"slow": 3, "fast": 3}


def test_prefix_balance_keeps_each_conversation_on_one_replica_and_moves_only_those_that_lose_theirs(router, quick):
    replicas = [serve(quick(), name) for name in "abc"]
    router.route(*replicas, balance="prefix")

    def homes(turns):
        system = {"role": "system", "content": "The same for everyone. " * 50}
        later = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Go on."}] * turns
        return [
            answerer(router.chat(messages=[system, {"role": "user", "content": f"{n}?"}, *later])) for n in range(24)
        ]

    first = homes(0)
    assert set(first) == set("abc")
    assert homes(1) == homes(3) == first
    router.drain(replicas[2])
    assert all(now == before or before == "c" for now, before in zip(homes(4), first, strict=True))


@pytest.mark.parametrize(("known", "route", "limit"), [(3, None, 3), (None, 2, 2), (3, 5, 5)])
def test_a_serve_never_has_more_in_flight_than_its_admission(router, quick, known, route, limit):
    router.route(serve(server := quick(ttft_ms=20), concurrency=known), concurrency=route)
    assert Crowd(router.url, "llm", clients=12, tokens=2, requests=48).run().outcomes == {"complete": 48}
    assert server.stats()["peak_concurrent"] == limit


def test_two_aliases_of_one_serve_share_its_admission_in_order_of_arrival(router, standin):
    shared = serve(server := busy(standin), concurrency=1)
    router.route(shared, alias="a")
    router.route(shared, alias="b")
    asked = []
    for number, alias in enumerate("ababb"):
        asked.append(router.later(model=alias, user=str(number)))
        assert router.reaches("waiting", number) and wait_for(lambda: server.seen, 30)
    assert len(server.seen) == 1
    server.go_on.set()
    assert {answer.result().status_code for answer in asked} == {200}
    assert [seen.body[-3:-2] for seen in server.seen] == [b"0", b"1", b"2", b"3", b"4"]


def test_a_full_queue_answers_429_with_retry_after_and_a_client_that_leaves_frees_its_place(router, standin):
    router.route(serve(server := busy(standin)), concurrency=1, queue=1)
    running = router.later()
    assert wait_for(lambda: server.seen, 30)
    with router.connect() as leaver:
        leaver.sendall(b'POST /v1/completions HTTP/1.1\r\nContent-Length: 15\r\n\r\n{"model":"llm"}')
        assert router.reaches("waiting", 1)
        refused = router.chat()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["code"] == "queue_full"
    assert router.reaches("waiting", 0)
    queued = router.later()
    assert router.reaches("waiting", 1)
    server.go_on.set()
    assert (running.result().status_code, queued.result().status_code, len(server.seen)) == (200, 200, 2)
