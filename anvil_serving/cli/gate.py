"""The gate's options, and asking at a terminal."""

import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from anvil_serving.cli.output import say
from anvil_serving.errors import Refused

if TYPE_CHECKING:
    from anvil_serving.mode.gate import Approval

Preview = Annotated[bool, typer.Option("--preview", help="Show the plan and its id, and change nothing.")]
Approve = Annotated[str | None, typer.Option(metavar="PLAN_ID", help="Apply the plan that --preview gave this id.")]
AllowInterruption = Annotated[
    bool, typer.Option("--allow-interruption", help="Accept what the plan says it interrupts.")
]

_GATE_FLAGS = ("--preview", "--allow-interruption", "--json")


def typed_command() -> str:
    """As the operator typed it, less the gate's own flags."""
    words, rest = [], iter(sys.argv[1:])
    for word in rest:
        if word == "--approve":
            next(rest, None)
        elif word not in _GATE_FLAGS and not word.startswith("--approve="):
            words.append(word)
    return shlex.join(["anvil-serving", *words]).encode(errors="replace").decode()


def applying_command(plan_id: str, interrupts: Sequence[str]) -> str:
    return f"{typed_command()} --approve {plan_id}" + (" --allow-interruption" if interrupts else "")


def at_terminal(as_json: bool) -> bool:
    return not as_json and all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def by_flags(approve: str | None, allow_interruption: bool) -> "Approval":
    from anvil_serving.mode.gate import Approval

    return Approval(how="plan id", plan_id=approve, allow_interruption=allow_interruption)


def ask(plan_id: str, name: str, interrupts: Sequence[str]) -> "Approval":
    """The plan is on the screen. Raises `Refused` for anything but the right answer."""
    from anvil_serving.mode.gate import Approval

    say()
    if interrupts:
        say(f"This interrupts {', '.join(interrupts)}.", "yellow", bold=True)
    try:
        answer = input(f"Type {name} to go on: " if interrupts else "Apply this plan? [y/N] ").strip().lower()
    except (EOFError, KeyboardInterrupt, UnicodeDecodeError):
        answer = ""
        say()
    if answer not in ((name.lower(),) if interrupts else ("y", "yes")):
        raise Refused("not_approved", "The plan was not approved.")
    return Approval(how="terminal", plan_id=plan_id, allow_interruption=bool(interrupts))
