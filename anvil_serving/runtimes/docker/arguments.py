"""The arguments of a container that was started by hand, which may hold secrets that no recipe can."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from anvil_serving.recipe.launch import Rendered
from anvil_serving.runtimes.docker.container import Container
from anvil_serving.runtimes.docker.daemon import Json

Flag = tuple[str, ...]

_SECRET_NAME = r"(?:key|token|secret|password)\b"
_SECRET_FLAG = re.compile(rf"(?<!\S)--[\w-]*{_SECRET_NAME}[= ]['\"]?([^\s'\"$-][^\s'\"]*)", re.IGNORECASE)


def running(container: Container) -> list[str]:
    return [*filter(None, container.config.get("Entrypoint") or ()), *(container.config.get("Cmd") or ())]


def secrets_in(container: Container) -> list[str]:
    """The values of flags such as `--api-key`."""
    return _SECRET_FLAG.findall(" ".join(running(container)))


def moved_secrets(container: Container, secrets: Mapping[str, str]) -> dict[str, str]:
    """Those that the container has in an argument, and the recipe in a variable, as `recipe import` writes it."""
    words = running(container)
    unset = {name: value for name, value in secrets.items() if name not in container.environment}
    return {name: value for name, value in unset.items() if value and any(value in word for word in words)}


def both_sides(
    container: Container, launch: Rendered, defaults: Json, moved: Mapping[str, str]
) -> tuple[list[Flag], list[Flag]]:
    """The container's arguments and the recipe's, in a form in which they can be compared."""
    if launch.entrypoint is None:
        words = [*(defaults.get("Entrypoint") or ()), *(launch.argv or defaults.get("Cmd") or ())]
    else:
        words = [*launch.entrypoint, *launch.argv]
    written = _by_flag(list(_revealed(words, moved)) if moved else words)
    kept = (
        flag
        for flag in _by_flag(running(container))
        if flag in written or not (flag[0].startswith("--") and set(flag[1:]) & set(moved.values()))
    )
    return list(kept), written


def shown(flag: Flag) -> str:
    if flag and flag[0].startswith("-") and re.search(_SECRET_NAME, flag[0], re.IGNORECASE):
        return f"`{flag[0]} ...`"
    return "`" + " ".join("..." if re.search(_SECRET_NAME, word, re.IGNORECASE) else word for word in flag) + "`"


def _revealed(words: Sequence[str], moved: Mapping[str, str]) -> Iterator[str]:
    """Without the shell that passes a variable on as a flag, and with each variable in a script filled in."""
    for at in range(len(words) - 3):
        shell, option, script, name = words[at : at + 4]
        if (shell, option, name) == ("sh", "-c", "sh") and script.startswith('exec "$@" '):
            words = [*words[:at], *words[at + 4 :]]
            break
    for word in words:
        for name, value in moved.items():
            word = word.replace(f"'\"${{{name}}}\"'", value).replace(f"${{{name}}}", value)
        yield word


def _by_flag(words: Sequence[str]) -> list[Flag]:
    """The program, then each flag with its values, by name: neither order nor `--a=b` for `--a b` is a difference."""
    split = [part for word in words for part in (word.split("=", 1) if re.match(r"--?[\w.-]+=", word) else [word])]
    starts = [at for at, word in enumerate(split) if at and re.match(r"--?[A-Za-z]", word)]
    flags = [tuple(split[start:end]) for start, end in pairwise([0, *starts, len(split)]) if end]
    return flags[:1] + sorted(flags[1:], key=lambda flag: flag[0])
