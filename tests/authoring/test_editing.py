from pathlib import Path

import pytest

from anvil_serving.authoring.drafts import Drafts
from anvil_serving.authoring.editing import Draft
from anvil_serving.errors import Refused

CASES = {
    "plain, with a comment": ("a:  old   # why\nb: 1\n", ("a",), "new", "a:  new   # why\nb: 1\n"),
    "quoted": ("a: 'old'\nb: \"old\"\n", ("b",), "new", "a: 'old'\nb: \"new\"\n"),
    "anchored": ("a: &old old\nb: *old\n", ("a",), "new", "a: &old new\nb: *old\n"),
    "folded": ("a: >-\n  old\n\nb: 1\n", ("a",), "new", "a: >-\n  new\n\nb: 1\n"),
    "after an accent": ("{é: ü😀, a: old}\n", ("a",), "n:1", "{é: ü😀, a: n:1}\n"),
    "left empty": ("a:\nb: 1\n", ("a",), "new", "a: new\nb: 1\n"),
    "a key in a flow mapping": ("m: { id: x }  # c\n", ("m", "r"), "v", "m: { id: x, r: v }  # c\n"),
    "a key in an empty mapping": ("m: {}\n", ("m", "r"), "v", "m: {r: v}\n"),
    "a key in a block": (
        "m:\n   id: x # c\n\n# n\nn: 1\n",
        ("m", "r"),
        "v",
        "m:\n   id: x # c\n   r: v\n\n# n\nn: 1\n",
    ),
    "after a literal": ("m:\n  s: |\n    a\n    b\nn: 1\n", ("m", "r"), 2, "m:\n  s: |\n    a\n    b\n  r: 2\nn: 1\n"),
    "with no last line end": ("n: 0\nm: 1", ("r",), "null", 'n: 0\nm: 1\nr: "null"'),
    "through an alias": ("x: &x {a: 1}\nm: *x\n", ("m", "r"), "v", "x: &x {a: 1}\nm: {<<: *x, r: v}\n"),
    "a list's entry": ("l:\n- a: 1\n  b: 2\n- c\n", ("l", 0), {"d": 1, "e": 2}, "l:\n- d: 1\n  e: 2\n- c\n"),
    "at the file's own indentation": (
        "serves:\n    a:\n        x: 1\n",
        ("serves", "b", "l"),
        [{"p": "a b", "q": 2}],
        'serves:\n    a:\n        x: 1\n    b:\n        l:\n            - p: "a b"\n              q: 2\n',
    ),
}


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize(("before", "keys", "value", "after"), CASES.values(), ids=CASES)
def test_setting_a_value_changes_nothing_else(saved, before, keys, value, after):
    draft = Draft(Path("r.yaml"), saved(before))
    draft.set(keys, value)
    assert draft.content == saved(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("l: []\n", "l: [{n: 1}]\n"),
        ("l: [a, ]\n", "l: [a, {n: 1}, ]\n"),
        ("l:\n- a # c\nm: 1\n", "l:\n- a # c\n- n: 1\nm: 1\n"),
        ("l:\n  -   a: 1\n      b: 2\n", "l:\n  -   a: 1\n      b: 2\n  - n: 1\n"),
        ("l: &l\n  - # a-b\n    a: 1\n", "l: &l\n  - # a-b\n    a: 1\n  - n: 1\n"),
    ],
)
def test_an_item_is_appended_in_the_lists_own_style(before, after):
    draft = Draft(Path("r.yaml"), before)
    draft.append(("l",), {"n": 1})
    assert draft.content == after


def test_saving_keeps_a_link_and_a_mode_and_is_all_or_nothing(tmp_path):
    real, link, other = (tmp_path / f"{name}.yaml" for name in ("real", "link", "other"))
    for path in (real, other):
        path.write_text("a: 1\n")
    real.chmod(0o640)
    link.symlink_to(real)
    drafts = Drafts(link)
    drafts.new_files[tmp_path / "new"] = b""
    for path in (link, other):
        drafts.draft(path).set(("a",), 2)
    other.write_text("a: edited meanwhile\n")
    with pytest.raises(Refused, match="something else changed it"):
        drafts.save()
    assert (real.read_text(), (tmp_path / "new").exists()) == ("a: 1\n", False)
    other.write_text("a: 1\n")
    drafts.save()
    assert (real.read_text(), real.stat().st_mode & 0o777, link.is_symlink()) == ("a: 2\n", 0o640, True)
