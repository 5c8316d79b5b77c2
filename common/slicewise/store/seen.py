"""Which scans a model has seen. A bundle holds no identifiers, so it knows them by a digest of their voxels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import digest, read_json, write_json

SEEN_FILE = "configs/seen.json"

type Use = Literal["training", "validation"]


@dataclass
class Seen:
    """The scans that were learnt from, with or without a label, and those that only chose the weights."""

    training: set[str] = field(default_factory=set)
    validation: set[str] = field(default_factory=set)

    @classmethod
    def of_scans(cls, training: Iterable[str | None], validation: Iterable[str | None]) -> Seen:
        """From each scan's `scan_digest`."""
        return cls({digest(scan) for scan in training if scan}, {digest(scan) for scan in validation if scan})

    @classmethod
    def of_bundles(cls, bundles: Iterable[Bundle]) -> Seen | None:
        """What any of them has seen. None if one keeps no record, as those before format 3 and imported ones."""
        seen = cls()
        for path in (bundle.root / SEEN_FILE for bundle in bundles):
            if not path.is_file():
                return None
            content = read_json(path)
            try:
                seen |= cls(set(content["training"]), set(content["validation"]))
            except (KeyError, TypeError) as error:
                raise InputError(f"{path} is damaged; restore it, or delete it") from error
        return seen

    def __or__(self, other: Seen) -> Seen:
        return Seen(self.training | other.training, self.validation | other.validation)

    def use_of(self, scan: str | None) -> Use | None:
        """What the scan with this `scan_digest` was used for, if anything."""
        key = digest(scan)
        return "training" if key in self.training else "validation" if key in self.validation else None

    def write(self, bundle: Bundle) -> None:
        """Store it in the bundle."""
        lists = {"training": sorted(self.training), "validation": sorted(self.validation - self.training)}
        write_json(bundle.root / SEEN_FILE, lists)
