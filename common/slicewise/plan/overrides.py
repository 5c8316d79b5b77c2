"""The fields of a plan that a user sets. `window` is no field, but a short way to set `channels`."""

from collections.abc import Mapping
from typing import Any

from slicewise.plan.plan import Plan
from slicewise.plan.windows import parse_windows
from slicewise_data.core.errors import unknown_name


def check_plan_overrides(overrides: Mapping[str, Any]) -> None:
    """Refuse a mistyped field or a wrong value, without any data."""
    known = {*Plan.model_fields, "window"} - {
        "format_version",
        "labels",
        "space",
        "image_channels",
        "layers",
        "traits",
        "experience",
        "recorded_dice",
    }
    for key in overrides.keys() - known:
        raise unknown_name("plan field", key, known)
    if "window" in overrides:
        parse_windows(overrides["window"])
    # A stand-in with room for any channel and label lets wrong values be refused before the data is read.
    stand_in = {"labels": {1: ""}, "modality": "", "image_channels": 1000, "channels": [{}], "patch_size": (32, 32)}
    overridden(stand_in, {key: value for key, value in overrides.items() if key not in ("keep_largest", "closing")})


def overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> Plan:
    """The caller has turned any `window` into the channels of `fields`."""
    return Plan.parse({**fields, **{key: value for key, value in overrides.items() if key != "window"}}, "plan field")
