import pytest

from anvil_serving.errors import Failure
from anvil_serving.values import sha256
from tests.rigs.engine import PATCHABLE, link

SETTINGS, LAUNCH, OWNED = (PATCHABLE[f"/app/{name}"][0] for name in ("settings.py", "launch.sh", "owned.conf"))
DIFF = """\
--- a/app/owned.conf
+++ b/app/owned.conf
@@ -1,2 +1,2 @@
-retries = 3
+retries = 9
 timeout = 3
--- a/app/other.conf
+++ b/app/other.conf
@@ -1 +1 @@
-a
+b
"""


def entry(path, before, after, **form):
    return {"path": path, "pristine": "absent" if before is None else sha256(before), "patched": sha256(after), **form}


def replacing(path, before, old, new):
    return entry(path, before, before.replace(old.encode(), new.encode()), replace={"old": old, "new": new})


def test_all_three_forms_are_applied_with_mode_and_owner_kept(docker, tmp_path):
    (tmp_path / "two.diff").write_text(DIFF)
    (tmp_path / "new.py").write_text("NEW = 1\n")
    script = "cd /app; stat -c '%a %u:%g' owned.conf launch.sh deep/er deep/er/new.py; cat owned.conf deep/er/new.py"
    instance = docker.instance(
        command=["sh", "-c", script + "; grep -o 'as [a-z]*' launch.sh; readlink link.py; head -1 settings.py"],
        patches=[
            entry("/app/owned.conf", OWNED, b"retries = 9\ntimeout = 3\n", diff="two.diff"),
            replacing("/app/launch.sh", LAUNCH, "shipped", "patched"),
            replacing("/app/link.py", SETTINGS, "hello", "linked"),
            entry("/app/deep/er/new.py", None, b"NEW = 1\n", file="new.py"),
        ],
    )
    for source in ("two.diff", "new.py"):
        (tmp_path / source).unlink()
    assert [check.detail for check in docker.runtime.create(instance, {})] == ["applies"] * 4
    docker.runtime.start(instance, {})
    docker.ended(instance)
    assert docker.runtime.log(instance).splitlines() == [
        *("640 1234:1234", "755 0:0", "755 0:0", "644 0:0"),
        *("retries = 9", "timeout = 3", "NEW = 1", "as patched", "settings.py", 'GREETING = "linked"'),
    ]


def test_one_mismatch_applies_none_and_every_patch_is_reported_with_its_hashes(docker, engine):
    patches = [
        replacing("/app/launch.sh", LAUNCH, "shipped", "patched"),
        replacing("/app/settings.py", SETTINGS.replace(b"hello", b"older"), "older", "hello"),
        replacing("/app/owned.conf", b"another file", "another", "this"),
        replacing("/app", b"a folder", "folder", "file"),
    ]
    with pytest.raises(Failure) as raised:
        docker.runtime.create(docker.instance(patches=patches), {})
    assert raised.value.code == "patch_mismatch"
    lines = raised.value.cause.splitlines()
    assert [line.split(": ")[1] for line in lines] == ["applies", "already applied", "mismatch", "mismatch"]
    assert sha256(OWNED) in lines[2] and sha256(b"another file") in lines[2]
    assert engine.containers() == []


def test_a_patched_container_restarts_and_a_changed_file_is_drift(docker, engine):
    instance = docker.run(patches=[replacing("/app/settings.py", SETTINGS, "hello", "patched")], stop_grace_period=0)
    docker.runtime.stop(instance)
    docker.runtime.start(instance, {})
    assert docker.runtime.drift(instance) == []
    engine.containers()[0].exec_run(["cp", "/app/owned.conf", "/app/settings.py"])
    (drift,) = docker.runtime.drift(instance)
    assert f"/app/settings.py is {sha256(OWNED)}" in drift


def test_a_patch_holds_under_an_images_volume_and_never_writes_through_a_link_to_the_host(docker, engine, tmp_path):
    files = {**engine.pacer_files, **link("/shortcut", "data")}
    image = engine.load(files, "with-volume:v1", changes=["VOLUME /app"])
    patch = replacing("/app/settings.py", SETTINGS, "hello", "patched")
    assert docker.output("head -1 /app/settings.py", image=image, patches=[patch]) == 'GREETING = "patched"\n'

    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "settings.py").write_bytes(SETTINGS)
    patch["path"] = "/shortcut/settings.py"
    with pytest.raises(Failure, match="in the mount /data"):
        docker.run(image=image, patches=[patch], volumes=["./data:/data"])
    assert (tmp_path / "data" / "settings.py").read_bytes() == SETTINGS
