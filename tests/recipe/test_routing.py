import pytest

from anvil_serving.errors import InvalidInput
from anvil_serving.recipe.load import load_recipe

RECIPE = """
version: 1
name: routed
serves:
  primary: {runtime: process, command: serve, served_as: qwen, port: 8000}
  spare: {runtime: process, command: serve, served_as: small}
  speech: {runtime: process, command: serve, probe: {path: /health}}
routes: {%s}
router: %s
"""
URL = "url: 'http://127.0.0.1:8080'"
HAPROXY = f"{{kind: haproxy, {URL}, socket: /run/haproxy/admin.sock, backend: llm}}"
PLAIN = "qwen: {serves: [primary]}"


def router(kind, more=""):
    return HAPROXY if kind == "haproxy" else f"{{kind: {kind}, {URL}{more}}}"


@pytest.fixture
def load(tmp_path):
    def loaded(routes, router):
        (tmp_path / "recipe.yaml").write_text(RECIPE % (routes, router))
        return load_recipe(tmp_path / "recipe.yaml").mode

    return loaded


@pytest.mark.parametrize("kind", ["smg", "sglang", "haproxy", "static"])
@pytest.mark.parametrize("setting", ["hold: 30s", "fallback: spare", "balance: prefix", "queue: 8"])
def test_what_only_the_built_in_router_can_do_is_invalid_for_another(load, kind, setting):
    routes = f"qwen: {{serves: [primary], {setting}}}"
    load(routes, router("builtin"))
    with pytest.raises(InvalidInput, match=rf"routes\.qwen\.{setting.split(':')[0]}: .*kind {kind}.*use kind builtin"):
        load(routes, router(kind))


@pytest.mark.parametrize("kind", ["smg", "sglang", "haproxy"])
def test_an_alias_is_invalid_for_a_router_that_passes_the_models_name_on(load, kind):
    load(PLAIN, router(kind))
    with pytest.raises(InvalidInput, match=r"cannot alias qwen as llm\.primary"):
        load("llm.primary: {serves: [primary]}", router(kind))


@pytest.mark.parametrize(
    ("routes", "router", "message"),
    [
        (PLAIN, "null", "routes need a router"),
        ("qwen: {serves: [primry]}", router("builtin"), "did you mean `primary`"),
        ("qwen: {serves: [primary, primary]}", router("builtin"), "listed twice"),
        ("qwen: {serves: [primary], fallback: primary}", router("builtin"), "already serves this alias"),
        ("qwen: {serves: [primary], fallback: nobody}", router("builtin"), "no serve named nobody"),
        ("qwen: {serves: [primary], concurrency: 4}", router("smg"), "use kind builtin or haproxy"),
        ("qwen: {serves: [primary], backend: llm}", router("builtin"), "use kind haproxy"),
        ("speech: {serves: [speech]}", router("smg"), "speech lists none"),
        (PLAIN, router("static", ", token: {from_env: T}"), "takes no `token`"),
        (PLAIN, router("smg", ", socket: /run/x"), "takes no `socket`"),
        (PLAIN, f"{{kind: haproxy, {URL}, backend: llm}}", "needs `socket`"),
        (PLAIN, f"{{kind: haproxy, {URL}, socket: admin.sock, backend: llm}}", "absolute path"),
        (PLAIN, f"{{kind: haproxy, {URL}, socket: 'localhost:9999'}}", "name the HAProxy backend"),
        ("qwen: {serves: [primary], backend: 'llm; show info'}", HAPROXY, "only letters"),
        (PLAIN + ", small: {serves: [spare]}", HAPROXY, "backend llm already carries qwen"),
        (PLAIN, "{url: '127.0.0.1:8080'}", "in full"),
        (PLAIN, "{url: 'http://127.0.0.1:eighty'}", "in full"),
    ],
)
def test_a_route_or_router_that_could_not_work_is_invalid(load, routes, router, message):
    with pytest.raises(InvalidInput, match=message):
        load(routes, router)


@pytest.mark.parametrize("url", ["http://admin:hunter2@127.0.0.1:8080", "http://127.0.0.1:8080/?key=hunter2"])
def test_a_url_with_a_credential_is_invalid_and_is_not_repeated(load, url):
    with pytest.raises(InvalidInput, match="`token` or `api_key`") as caught:
        load(PLAIN, f"{{url: '{url}'}}")
    assert "hunter2" not in f"{caught.value} {caught.value.document}"


def test_a_router_is_read_as_people_type_it(load):
    mode = load(PLAIN, "{kind: HAProxy, url: 'http://127.0.0.1:8080/v1/', socket: '[::1]:9999', backend: llm}")
    assert (mode.router.kind, mode.router.url) == ("haproxy", "http://127.0.0.1:8080")


def test_a_static_router_needs_a_serve_that_it_can_find(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(RECIPE % ("small: {serves: [spare]}", router("static")))
    with pytest.raises(InvalidInput, match=r"serves\.spare: a static router is never told a port"):
        load_recipe(path)
