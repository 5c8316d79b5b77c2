"""The base of typed records that users may override, with one-line errors."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from slicewise_data.core.errors import UsageError, unknown_name


class Record(BaseModel):
    """Frozen, and with no unknown field or number that is not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], kind: str) -> Self:
        """The record with these values. An error calls a field a `kind`, such as a setting."""
        for key in values.keys() - cls.model_fields.keys():
            raise unknown_name(kind, key, cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = f" '{first['loc'][0]}' = {first['input']!r}" if first["loc"] else ""
            raise UsageError(f"wrong {kind}{name}: {first['msg'].removeprefix('Value error, ')}") from error
