"""The parts that train.json names. MONAI builds them once the data are read, since the plan sizes the network."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from monai.bundle import ConfigParser, ReferenceResolver

from slicewise.store.bundle import SHIPPED, Bundle
from slicewise.training.failures import blamed
from slicewise_data.core.errors import UsageError

_HANDLERS = ("train#handlers", "validate#handlers")
# What decides the result, and so stays in the trained bundle. Handlers do not stay: they often hold paths.
_RECIPE = ("loss", "optimizer", "train#preprocessing", "train#dataloader", "train#inferer", "validate#key_metric")
# What the run itself puts in place of these ids.
_PROVIDED = {"bundle_root", "output_dir", "device", "chosen", "network_def", "train#dataset", "train#trainer"}
# The settings that take effect only where the config refers to them, by the slot that does so as shipped.
_SETTINGS_OF = {
    "loss": ("dice_weight", "boundary_weight"),
    "optimizer": ("optimizer", "learning_rate", "weight_decay", "beta2"),
    "train#random_transforms": ("rotation", "scale", "brightness", "variation", "elastic"),
    "train#dataloader": ("batch_size",),
}
_SCHEDULE_SETTINGS = ("schedule", "warmup", "lowest_rate")


def shipped_config() -> dict[str, Any]:
    """A template's train.json. The templates differ only in their networks and recipes."""
    return Bundle(SHIPPED / "s_mlp").config("train")


class Slots:
    """`parser` holds the running config. Without one, as for bundles before format 3, the shipped parts run."""

    def __init__(self, parser: ConfigParser | None = None) -> None:
        self.is_configured = parser is not None
        self.parser = ConfigParser(shipped_config()) if parser is None else parser

    @contextmanager
    def opened(self, **provided: Any) -> Iterator[None]:
        """Forget what was built before, which may hold another network, and build from `provided` instead."""
        resolver = self.parser.ref_resolver
        own_ids = map(resolver.normalize_id, ("train#trainer", "train#dataset", "validate#dataset"))
        own = {key: resolver.resolved_content[key] for key in own_ids if key in resolver.resolved_content}
        self.parser.parse(reset=True)
        for config_id, value in provided.items():
            self.provide(config_id, value)
        try:
            yield
        finally:
            resolver.resolved_content.update(own)

    def provide(self, config_id: str, value: Any) -> None:
        """From now on, a reference to `config_id` means `value`."""
        self.parser.ref_resolver.resolved_content[ReferenceResolver.normalize_id(config_id)] = value

    def build(self, config_id: str) -> Any:
        """The object that the config names there, or None if it has no such id."""
        with blamed(config_id):
            return self.parser.get_parsed_content(config_id) if config_id in self.parser else None

    def handlers(self, config_id: str) -> list[Any]:
        """The Ignite handlers listed there."""
        handlers = self.build(config_id) or []
        if not isinstance(handlers, list | tuple) or not all(hasattr(handler, "attach") for handler in handlers):
            raise UsageError(f"{config_id} is a list of handlers, each with an attach method")
        return list(handlers)

    def is_shipped(self, config_id: str) -> bool:
        """Whether the slot is as the templates have it."""
        return self._text(config_id) == Slots()._text(config_id)

    def check(self, given: Collection[str]) -> None:
        """Refuse what cannot take effect. `given` names the settings that the user chose."""
        for slot in _RECIPE:
            written = self.parser.get(slot)
            if isinstance(written, str) and not written.startswith(("$", "@", "%")):
                hint = f"; did you mean 'settings#optimizer' = '{written}'?" if slot == "optimizer" else ""
                raise UsageError(f'{slot} is a component, such as {{"_target_": ...}}, not a name{hint}')
        used = self._reached([*_RECIPE, *_HANDLERS])
        text = " ".join(map(self._text, used))
        transforms = "train#random_transforms"
        if transforms not in used and self.parser.get(transforms) and not self.is_shipped(transforms):
            raise UsageError(f"{transforms} has no effect, since train#preprocessing does not refer to it")
        for slot, names in _SETTINGS_OF.items():
            for name in (name for name in names if name in given and f"@chosen.{name}" not in text):
                raise UsageError(
                    f"settings#{name} has no effect, since {slot} was changed; "
                    f'leave it out, or refer to it there as "$@chosen.{name}"'
                )
        for name in (name for name in _SCHEDULE_SETTINGS if name in given and "LrScheduleHandler" in text):
            raise UsageError(f"settings#{name} has no effect, since an LrScheduleHandler sets the learning rate")
        for step in ("initialize", "training", "run"):
            if re.search(r"@network(_def)?\b", self._text(step)):
                raise UsageError(
                    f"{step} cannot use @network, which is built once the data are read; use train#handlers or finalize"
                )

    def identity(self) -> list[str]:
        """Changes when a part that decides the result does."""
        return [self._text(config_id) for config_id in sorted(self._reached(_RECIPE))]

    def kept(self, template: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of the trained bundle's train.json that differ from its `template`'s."""
        if not self.is_configured:
            return {}
        stored = ConfigParser(json.loads(json.dumps(template)))
        for slot in _RECIPE:
            items = {config_id: self.parser.get(config_id) for config_id in self._reached([slot]) - _PROVIDED}
            # An object that a Python caller put in the config cannot be stored.
            if _is_json(items):
                for config_id, item in items.items():
                    if self._text(config_id) != _dumped(stored.get(config_id)):
                        stored.set(item, config_id)
        for config_id in _HANDLERS:
            stored.set([], config_id)
        for config_id in ("dataset_dir", "output_dir", "train#dataset#data", "validate#dataset#data"):
            stored.set(None, config_id)
        return {key: value for key, value in stored.get().items() if key not in template or value != template[key]}

    def _text(self, config_id: str) -> str:
        return _dumped(self.parser.get(config_id))

    def _reached(self, config_ids: Iterable[str]) -> set[str]:
        """These ids, and all that they refer to in turn."""
        reached, waiting = set[str](), list(config_ids)
        while waiting:
            config_id = waiting.pop()
            if config_id not in reached and config_id in self.parser:
                reached.add(config_id)
                if config_id not in _PROVIDED:
                    waiting += re.findall(r"@(\w+(?:#\w+)*)", self._text(config_id))
        return reached


def _dumped(item: Any) -> str:
    """MONAI writes `#` as `::` while it parses."""
    return json.dumps(item, default=repr).replace("::", "#")


def _is_json(item: Any) -> bool:
    try:
        json.dumps(item)
    except TypeError:
        return False
    return True
