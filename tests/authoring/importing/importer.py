"""`recipe import` without the start of a command, and its recipe as the loader reads it back."""

import json
from dataclasses import dataclass

import yaml

from anvil_serving.authoring.importing import run
from anvil_serving.recipe.launch import render
from anvil_serving.recipe.load import examine
from anvil_serving.recipe.resolved import Mode


@dataclass
class Outcome:
    report: run.Imported
    mode: Mode

    @property
    def serve(self):
        [serve] = self.mode.serves.values()
        return serve

    @property
    def written(self):
        [serve] = yaml.safe_load(self.report.recipe)["serves"].values()
        return serve

    @property
    def argv(self):
        return launched(self.serve).argv

    @property
    def everything(self):
        return json.dumps(self.report.model_dump())


def launched(serve, model_path="MODEL_PATH"):
    host = serve.bind if serve.network_mode == "host" else "0.0.0.0"
    return render(serve, host=host, port=serve.container_port or serve.port or 0, paths={"model": model_path})


class Importer:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self._monkeypatch = monkeypatch

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def __call__(self, *texts, services=(), env=None, env_files=(), output="recipe.yaml"):
        paths = [str(self.write(f"source-{number}", text)) for number, text in enumerate(texts)]
        with self._monkeypatch.context() as shell:
            for name, value in (env or {}).items():
                shell.setenv(name, value)
            report = run.import_source(run.read_files(paths, env_files), services, None, self.folder / output)
        run.write(report, self.folder / output)
        examined = examine(self.folder / output, require_pins=False)
        assert examined.loaded, examined.problems
        return Outcome(report, examined.loaded.mode)

    def service(self, body, **options):
        """A Compose file of one service, named `llm`."""
        indented = "".join(f"    {line}\n" for line in body.splitlines())
        return self(f"services:\n  llm:\n{indented}", **options)
