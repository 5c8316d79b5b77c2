"""Rendering the templates. Text in an HTML page is always escaped."""

import base64
import functools
import hashlib
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from slicewise import __version__
from slicewise_data.core.anatomy import hex_colour


def render(template: str, **values: Any) -> str:
    """The template of this name, filled with the values."""
    return _environment().get_template(template).render(values)


def data_url(content: bytes, media_type: str = "image/jpeg") -> str:
    """The content as a URL, so that a page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _script_hash(script: str) -> str:
    """How a page's security policy names the one script that may run in it."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("slicewise.reports"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["version"] = __version__
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters["script_hash"] = _script_hash
    environment.filters["data_url"] = data_url
    environment.filters["css_colour"] = hex_colour
    environment.filters["figure"] = lambda value, digits=3: "n/a" if value is None else f"{value:.{digits}f}"
    return environment
