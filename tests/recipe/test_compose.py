import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from anvil_serving.recipe.load import load_recipe
from anvil_serving.recipe.resolved import Mode
from anvil_serving.recipe.schema import recipe_schema
from tests.recipe.writing import recipe, serve_of

BIND = {"type": "bind", "source": "/a", "target": "/b"}
FORMS = [
    ("entrypoint: sh -c 'a b'", ["sh", "-c", "a b"]),
    ("entrypoint: []", []),
    ("entrypoint: ''", []),
    ("environment: [A=1, B=x=y, C=]", {"A": "1", "B": "x=y", "C": ""}),
    ("labels: [a=1, b]", {"a": "1", "b": ""}),
    ("labels: {a: 010, b: true}", {"a": "010", "b": "true"}),
    ("extra_hosts: ['a:host-gateway', 'b=::1', 'c:::1']", {"a": "host-gateway", "b": "::1", "c": "::1"}),
    ("volumes: ['/a:/b/']", [BIND]),
    ("volumes: ['/a:/b:ro,Z']", [{**BIND, "read_only": True, "options": ["Z"]}]),
    ("volumes: ['/a:/b:RW, z']", [{**BIND, "options": ["z"]}]),
    ("volumes: ['cache:/b', /c]", [{**BIND, "type": "volume", "source": "cache"}, {"type": "volume", "target": "/c"}]),
    (
        "volumes: [{type: bind, source: /a, target: /b, bind: {propagation: rslave, create_host_path: false}}]",
        [{**BIND, "options": ["rslave"]}],
    ),
    (
        "volumes: [{type: tmpfs, target: /t, tmpfs: {size: 1gb, mode: 0o1777}}]",
        [{"type": "tmpfs", "target": "/t", "options": ["size=1g", "mode=1777"]}],
    ),
    ("ports: ['22:22', 9000]", [{"target": 22, "published": 22}, {"target": 9000}]),
    ("ports: ['[::1]:1:2/udp']", [{"target": 2, "published": 1, "host_ip": "::1", "protocol": "udp"}]),
    ("ports: ['127.0.0.1::2']", [{"target": 2, "host_ip": "127.0.0.1"}]),
    ("ports: ['80-81:90-91']", [{"target": 90, "published": 80}, {"target": 91, "published": 81}]),
    ("ports: [{target: 2, published: '1'}]", [{"target": 2, "published": 1}]),
    (
        "ulimits: {memlock: -1, nofile: {soft: 1, hard: 2}}",
        {"memlock": {"soft": -1, "hard": -1}, "nofile": {"soft": 1, "hard": 2}},
    ),
    ("networks: [a, b]", {"a": {}, "b": {}}),
    ("networks: {a: null, b: {aliases: [llm]}}", {"a": {}, "b": {"aliases": ["llm"]}}),
    ("shm_size: 16gb", 16 << 30),
    ("shm_size: 1.5 GiB", 3 << 29),
    ("mem_limit: 1048576", 1 << 20),
    ("tmpfs: /run:size=1m", ["/run:size=1m"]),
    ("devices: [/dev/kfd, {source: /dev/a, permissions: r}]", ["/dev/kfd", "/dev/a:/dev/a:r"]),
    ("restart: on-failure:3", "on-failure:3"),
    ("user: 1000", "1000"),
    ("cpuset: 0", "0"),
    ("stop_grace_period: 1m30s", 90),
    ("gpus: all", "all"),
    ("gpus: [0, '1', GPU-AB12]", [0, 1, "GPU-ab12"]),
    ("bind: localhost", None),
    ("restart: no", None),
    ("volumes:\n  # - /a:/b", None),
]


@pytest.mark.parametrize(("line", "value"), FORMS)
def test_each_compose_form_is_read_into_one_that_survives_storage(tmp_path, line, value):
    mode = load_recipe(recipe(tmp_path, line)).mode
    stored = mode.model_dump(mode="json", exclude_defaults=True)
    assert stored["serves"]["main"].get(line.split(":")[0]) == value
    assert Mode.model_validate(json.loads(json.dumps(stored))) == mode


def test_the_schema_accepts_each_of_those_forms(tmp_path):
    validator = Draft202012Validator(recipe_schema())
    refused = [line for line, _ in FORMS if not validator.is_valid(yaml.safe_load(recipe(tmp_path, line).read_text()))]
    assert refused == []


def test_a_choice_may_be_typed_in_any_case(tmp_path):
    serve = serve_of(recipe(tmp_path, "engine: SGLang\ngpus: ALL\nprobe: Chat\nrestart: Always\nipc: host"))
    assert (serve.engine, serve.gpus, serve.probe, serve.restart) == ("sglang", "all", "chat", "always")
