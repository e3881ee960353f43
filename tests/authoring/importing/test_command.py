import httpx
import yaml

from tests.rigs.pacer import free_port

LINE = "docker run --rm --gpus all -e HF_TOKEN=abc123 -p 8000:8000 vllm/vllm-openai:v1 --model a/b\n"


def test_an_import_that_needs_pins_is_written_with_no_docker_and_the_next_step_is_printed(anvil):
    result = anvil("recipe", "import", "-", "--output", "recipes/My Qwen.yaml", input=LINE)
    recipe = yaml.safe_load((anvil.folder / "recipes/My Qwen.yaml").read_text())

    assert (recipe["name"], recipe["serves"]["primary"]["model"]) == ("My-Qwen", {"id": "a/b", "revision": "main"})
    assert "export HF_TOKEN=" in result.out
    assert "anvil-serving recipe pin 'recipes/My Qwen.yaml'" in result.out
    assert "--rm" in result.out
    assert not anvil.home.exists()


def test_an_existing_file_is_replaced_only_when_told_and_the_source_never(anvil):
    source, output = anvil.write("run.sh", LINE), anvil.write("recipe.yaml", "mine")

    refused = anvil("recipe", "import", source, "--output", output, "--json", expect=2).json
    anvil("recipe", "import", "run.sh", "--output", source, "--force", expect=2)
    assert (refused["error"]["code"], output.read_text(), source.read_text()) == ("output_exists", "mine", LINE)

    done = anvil("recipe", "import", source, "--output", output, "--force", "--name", "qwen", "--json").json
    assert (done["name"], done["serves"], done["pinned"]) == ("qwen", ["primary"], False)
    assert done["recipe"] == output.read_text()


def test_with_no_output_stdout_is_the_recipe_alone_in_any_locale(anvil):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = anvil("recipe", "import", "-", input=LINE.replace("a/b", "/modèle"), env=ascii_only)
    assert yaml.safe_load(result.out)["serves"]["primary"]["served_as"] == "/modèle"
    assert "Next" in result.err


def test_a_source_and_a_container_exclude_each_other(anvil):
    assert anvil("recipe", "import", "a", "--container", "b", "--json", expect=2).json["error"]["code"] == "usage"


def test_a_compose_file_is_imported_pinned_and_entered(anvil, engine):
    anvil.env |= engine.env
    port = free_port()
    anvil.write("stack/.env", f"IMAGE={engine.pacer_image.partition('@')[0]}\nPORT={port}\n")
    anvil.write(
        "stack/compose.yaml",
        """
services:
  chat:
    image: ${IMAGE}
    ports: ["${PORT}:8000"]
    entrypoint: [sh, -c, 'exec /pacer --ttft-ms 1 "$$@"', --]
    command: --host 0.0.0.0 --port 8000 --model ${MODEL:-small}
  cache: {image: redis}
""",
    )
    anvil("recipe", "import", "stack/compose.yaml", "--output", "chat.yaml")
    anvil("recipe", "pin", "chat.yaml")

    assert anvil.apply("mode", "enter", "chat.yaml").json["outcome"] == "verified"
    assert httpx.get(f"http://127.0.0.1:{port}/v1/models").json()["data"][0]["id"] == "small"
    assert "#   cache: not a model server\n" in (anvil.folder / "chat.yaml").read_text()
