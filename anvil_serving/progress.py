"""How long work tells the operator where it is."""


class Progress:
    """Reports to nobody. The command line draws the same calls on stderr. Safe to call from any thread."""

    def phase(self, name: str, detail: str = "") -> None:
        """A new piece of work has begun."""

    def status(self, line: str) -> None:
        """The latest sign of life, such as the engine's last log line. It replaces the one before."""

    def transfer(self, name: str, done: int, total: int | None) -> None:
        """Bytes of a pull or a download."""

    def note(self, line: str) -> None:
        """Something that stays on the screen."""
