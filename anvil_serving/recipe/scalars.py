"""Small values that several parts of a recipe share."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from anvil_serving.units import parse_duration
from anvil_serving.values import Value


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


Duration = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_seconds, json_schema_input_type=str | float)
]


class Secret(Value):
    """Where a secret is found. Only this reference is ever stored or shown."""

    from_env: str | None = Field(None, description="The environment variable that holds the value.")
    from_file: str | None = Field(None, description="The file that holds the value.")
    optional: bool = Field(False, description="The secret may be unset.")

    def __str__(self) -> str:
        return f"from_env {self.from_env}" if self.from_env else f"from_file {self.from_file}"
