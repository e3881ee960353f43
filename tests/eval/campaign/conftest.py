import json

import pytest

from tests.mode.site import Site

QUICK = {
    "preflight": {"checks": ["streaming"], "allow_finish": ["length"], "max_tokens": 2},
    "screen": {"concurrency": 4, "requests": 4, "input_tokens": 64, "output_tokens": 2, "warmup": 0},
    "headline": [],
    "repeats": 1,
}


class Lab(Site):
    """A host whose `prod.yaml` is one pacer, on a fixed port, with `vars.slots` slots."""

    def production(self, **keys):
        serve = self.pacer(port=self.port, flags={"--slots": "${{ vars.slots }}", "--ttft-ms": 100})
        return self.recipe("prod", serve, top={"vars": {"slots": 1}}, **keys)

    def campaign(self, arms, **keys):
        document = {"version": 1, "name": "night", "arms": arms, **QUICK, **keys}
        return self.write("night.yaml", json.dumps(document, indent=1))

    def run(self, *flags, expect=0, **options):
        return self(*self.command(*flags), expect=expect, **options).json

    def command(self, *flags):
        return [*self.approval("eval", "campaign", "night.yaml", "--output", "out", *flags), "--json"]

    def record(self):
        path = self.folder / "out/campaign.json"
        return json.loads(path.read_text()) if path.exists() else {"visits": []}

    def visits(self):
        return [f"{visit['arm']} {visit['phase']} {visit['outcome']}" for visit in self.record()["visits"]]


@pytest.fixture
def lab(tmp_path, pacer_binary):
    host = Lab(tmp_path, pacer_binary)
    yield host
    host.close()
