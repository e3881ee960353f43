import contextlib
import json
import re
import shlex

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from anvil_serving.errors import InvalidInput
from tests.authoring.importing.test_compose import STACK
from tests.authoring.importing.test_run_line import LINE


def seeded(test):
    quiet = list(HealthCheck)
    return seed(8)(settings(max_examples=60, deadline=None, database=None, suppress_health_check=quiet)(test))


TRAPS = ["0.90", "010", "no", "true", "null", "~", "22:22", "1e3", "-1", "", " ", "--", "-", "$A", "${A}", "a: b", "#"]
values = st.sampled_from(TRAPS) | st.text("ab1 \t\n'\"\\$#:,[]{}*&!|>%@`é\u2028", max_size=8).filter(
    lambda text: "${{" not in text
)
words = st.lists(st.sampled_from(["--a", "--b", "-c", "--long-name"]) | values, max_size=8)
environments = st.dictionaries(st.sampled_from(["A", "b", "C_1", "no", "1"]), values, max_size=3)


@seeded
@given(words, environments)
def test_any_command_and_environment_of_a_compose_file_reach_the_engine_unchanged(importer, command, environment):
    service = {"image": "example/server", "command": command, "environment": environment}
    outcome = importer(json.dumps({"services": {"llm": service}}).replace("$", "$$"))
    assert (list(outcome.argv), outcome.serve.environment) == (command, environment)


@seeded
@given(words, environments)
def test_any_command_and_environment_of_a_run_line_reach_the_engine_unchanged(importer, command, environment):
    options = [word for name, value in environment.items() for word in ("-e", f"{name}={value}")]
    outcome = importer(shlex.join(["docker", "run", *options, "example/server", *command]))
    assert (list(outcome.argv), outcome.serve.environment) == (command, environment)


@seeded
@given(st.from_regex(r"zq[A-Za-z0-9_./+-]{6,20}", fullmatch=True), st.data())
def test_no_secret_is_ever_written_or_shown(importer, secret, data):
    value = data.draw(st.sampled_from([secret, "$MY_TOKEN", "${MY_TOKEN:-x}", f"'{secret}'"]))
    option = data.draw(
        st.sampled_from(["", "-e A_SECRET=%s", "--env=HF_TOKEN=%s", "-l a.token=%s", "--log-opt token=%s"])
    )
    image = data.draw(st.sampled_from(["vllm/vllm-openai", "lmsysorg/sglang run", "x/llama.cpp", "example/server"]))
    flag = data.draw(st.sampled_from(["", "--api-key %s", "--api-key=%s", "--hf-token %s", "A_PASSWORD=%s run"]))
    wrapper = data.draw(st.sampled_from(["%s", 'sh -c "%s"', "sh -c 'run \"$@\"' sh %s"]))
    line = f"docker run {option} {image} {wrapper % flag}".replace("%s", value)
    try:
        shown = importer(line, env={"MY_TOKEN": secret}).everything
    except InvalidInput as error:
        shown = f"{error} {error.next}"
    assert secret not in shown


SPLINTERS = ["", "[]", "{}", "null", "[[a]]", "{a: {b: c}}", "-", "'", '"', "\\", "$", "${", "$(", ":", "\n", "0", "é"]


@seeded
@given(st.sampled_from([STACK, LINE]), st.data())
def test_a_damaged_source_gives_a_valid_recipe_or_a_message(importer, text, data):
    importer.write("settings/base.env", "")
    importer.write("parts/base.yaml", "services: {llama: {image: x/llama.cpp}}")
    pieces = re.split(r"((?<=: ).*|(?<=- ).*)" if text is STACK else r"([\w./-]+)", text)
    for _ in range(data.draw(st.integers(1, 3))):
        pieces[data.draw(st.integers(0, len(pieces) // 2 - 1)) * 2 + 1] = data.draw(st.sampled_from(SPLINTERS))
    with contextlib.suppress(InvalidInput):
        outcome = importer("".join(pieces), env={"TAG": "v1", "PORT": "80"})
        assert tuple(outcome.mode.serves) == outcome.report.serves
