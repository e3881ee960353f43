import yaml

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


def test_with_no_output_stdout_is_the_recipe_alone(anvil):
    result = anvil("recipe", "import", "-", input=LINE)
    assert yaml.safe_load(result.out)["serves"]["primary"]["port"] == 8000
    assert "Next" in result.err


def test_a_source_and_a_container_exclude_each_other(anvil):
    assert anvil("recipe", "import", "a", "--container", "b", "--json", expect=2).json["error"]["code"] == "usage"
