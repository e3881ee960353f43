"""Entering, leaving and going back, and what keeps running meanwhile."""

import stat

from tests.mode.site import actions


def test_leave_goes_to_the_mode_that_was_replaced_with_no_recipe_file_left(routed):
    first, second = routed.recipe("first", routed.pacer(1)), routed.recipe("second", routed.pacer(2))
    url = routed.enter(first)["serves"][0]["url"]
    assert routed.preview("enter", second)["interrupts"] == []
    assert routed.enter(second)["transition"] == 2
    first.unlink(), second.unlink()
    back = routed.leave()
    assert (back["outcome"], back["mode"], back["serves"][0]["url"]) == ("verified", "first", url)
    assert routed.chat().headers["x-anvil-serve"] == "primary"
    assert routed.preview("leave")["interrupts"] == ["llm"]
    assert routed.leave()["mode"] is None
    assert (routed.pacers(), routed.aliases()) == ([], [])
    assert routed("mode", "leave", "--json").json["outcome"] == "unchanged"


def test_entering_the_current_mode_changes_nothing(routed):
    recipe = routed.recipe("same")
    routed.enter(recipe)
    before = routed.pacers(), routed.ledger.issued()
    moved = recipe.rename(recipe.with_name("elsewhere.yaml"))
    assert routed.preview("enter", moved)["steps"] == []
    again = routed("mode", "enter", moved, "--json").json
    assert (again["outcome"], again["transition"], again["mode"]) == ("unchanged", None, "same")
    assert (routed.pacers(), routed.ledger.issued()) == before


def test_a_serve_with_the_same_fingerprint_keeps_running(routed):
    routed.enter(routed.recipe("one", routed.pacer(1)))
    running = routed.pacers()
    more = routed.recipe("two", routed.pacer(1, ready={"timeout": "5m"}), extra=routed.pacer(2))
    assert "stop primary" not in actions(routed.preview("enter", more))
    routed.enter(more)
    assert len(routed.pacers()) == 2 and set(running) < set(routed.pacers())
    routed.leave()
    assert routed.pacers() == running


def test_asking_the_wrong_thing_of_a_serve_that_is_kept_does_not_restart_it(routed):
    routed.enter(routed.recipe("right", routed.pacer(1)))
    running = routed.pacers()
    assert (
        routed.enter(routed.recipe("wrong", routed.pacer(1, served_as="other"), routes={}), expect=4)["mode"] == "right"
    )
    assert (routed.serving(), routed.pacers()) == ("right", running)


def test_rollback_cuts_the_stack_or_pushes_a_mode_that_is_no_longer_on_it(site):
    for variant, name in enumerate(("a", "b", "c")):
        site.enter(site.recipe(name, site.pacer(variant)))
    assert site.status()["stack"] == ["c", "b", "a"]
    site.apply("mode", "rollback", "--to", "1")
    assert site.status()["stack"] == ["a"]
    site.apply("mode", "rollback", "--to", "c")
    assert (site.serving(), site.status()["stack"]) == ("c", ["c", "a"])
    assert site.apply("mode", "rollback", "--to", "c").json["outcome"] == "unchanged"
    site.apply("mode", "rollback", "--to", "idle")
    assert (site.serving(), site.pacers()) == (None, [])


def test_a_guessed_way_back_is_refused_with_the_real_ones(site):
    site.enter(site.recipe("real"))
    site.enter(site.recipe("broken", site.shell("exit 1")), expect=4)
    for guess in ("split", "broken", "2", "9" * 30):
        error = site("mode", "rollback", "--to", guess, "--preview", "--json", expect=3).json["error"]
        assert (error["code"], error["cause"]) == ("unknown_reference", "The latest modes: real, idle")
    assert site.serving() == "real"


def test_stopping_a_serve_that_has_no_route_is_an_interruption(site):
    site.enter(site.recipe("one", site.pacer(1)))
    assert site.preview("enter", site.recipe("two", site.pacer(2)))["interrupts"] == ["primary"]


def test_a_restored_process_gets_the_path_that_it_was_first_entered_with(site):
    site.enter(site.recipe("one", site.shell('echo "path $PATH"; $PACER')), env={"PATH": "/first:/usr/bin:/bin"})
    site.enter(site.recipe("two", site.pacer(2)))
    site.leave()
    assert "path /first:/usr/bin:/bin" in site("serve", "logs", "primary").out


def test_secrets_are_kept_privately_for_the_way_back_and_shown_nowhere(site):
    secret = "hf_sEcReT-value-0123456789"
    needs = {"environment": {"TOKEN": {"from_env": "MY_TOKEN"}}, "port": site.port}
    keeper = site.recipe("keeper", site.shell('echo "token $TOKEN"; [ -n "$TOKEN" ] && $PACER', **needs))
    screen = str(site.enter(keeper, env={"MY_TOKEN": secret}))
    leaky = site.recipe("leaky", site.shell('echo "bad token $TOKEN"; exit 1', **needs))
    assert "MY_TOKEN is not set" in site.blockers("enter", leaky)[0]
    screen += str(site.enter(leaky, env={"MY_TOKEN": secret}, expect=4))
    site.enter(site.recipe("plain", site.pacer(port=site.port)))
    assert site.leave()["mode"] == "keeper"
    for command in (("ledger", "export"), ("ledger", "show", 2), ("serve", "logs", "primary", "--transition", 2)):
        screen += site(*command).text
    assert "bad token" in screen and secret not in screen
    assert secret.encode() not in site.ledger.path.read_bytes()
    (kept,) = (site.home / "secrets").iterdir()
    assert (stat.S_IMODE(kept.stat().st_mode), stat.S_IMODE(site.home.stat().st_mode)) == (0o600, 0o700)
    site.leave()
    assert not [path for path in site.home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_a_new_recipes_hold_and_fallback_cover_its_own_swap(routed):
    spare, route = routed.pacer(9), {"serves": ["primary"]}
    routed.enter(routed.recipe("old", routed.pacer(1, port=routed.port), spare=spare))
    for keys, words in (({"hold": "1m"}, "holds new requests for up to 1m"), ({"fallback": "spare"}, "fallback spare")):
        new = routed.recipe("new", routed.pacer(2, port=routed.port), spare=spare, routes={"llm": route | keys})
        plan = routed.preview("enter", new)
        assert words in plan["interruptions"][0]["detail"] and "hold llm" in actions(plan)
    assert routed.enter(new)["outcome"] == "verified"


def test_a_serve_is_drained_and_readmitted_by_hand_on_the_record(routed):
    routed.enter(routed.recipe("pair", other=routed.pacer(2), routes={"llm": {"serves": ["primary", "other"]}}))
    assert routed("router", "drain", "primary", "--json").json == {"serve": "primary", "drained": True, "in_flight": 0}
    assert {routed.chat().headers["x-anvil-serve"] for _ in range(4)} == {"other"}
    assert "primary is drained" in routed.status(expect=6)["routes"][0]["detail"]
    routed("router", "readmit", "primary")
    assert routed.serving() == "pair"
    assert [event["serve"] for kind in ("drained", "readmitted") for event in routed.events(kind)] == ["primary"] * 2
    assert routed("router", "drain", "nobody", "--json", expect=3).json["error"]["code"] == "unknown_serve"


def test_draining_an_aliass_only_serve_says_that_nothing_answers_it(routed):
    routed.enter(routed.recipe("one"))
    assert "llm has no other serve" in routed("router", "drain", "primary").err
