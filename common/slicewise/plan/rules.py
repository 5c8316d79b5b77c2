"""Derives a plan from a data set's fingerprints. Every rule is general; none knows a particular data set."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slicewise.plan.layers import derive_layers
from slicewise.plan.locating import derive_locating
from slicewise.plan.overrides import check_plan_overrides, overridden
from slicewise.plan.plan import AXES, Plan
from slicewise.plan.symmetry import Symmetry
from slicewise.plan.uptake import suv_channels, suv_windows
from slicewise.plan.windows import parse_windows
from slicewise_data.core.orientation import THICK_SLICE_RATIO
from slicewise_data.core.text import name_key
from slicewise_data.datasets.fingerprint import Fingerprint, StructurePrint, body_threshold
from slicewise_data.datasets.survey import Survey

# The narrowest structure should be this many pixels wide, where the scan's own resolution allows.
_PIXELS_PER_WIDTH = 3.0
_MOST_ENLARGED = 1.7
# Of the pixel that the budget affords. Any finer, a patch loses as much in context as it gains in detail.
_FINEST_ENLARGED = 0.6
_LARGEST_MULTI_PLANE_SIDE = 192


@dataclass(frozen=True)
class Budget:
    """The slice and patch sides, in pixels, that the available computation can learn from."""

    slice_side: int
    patch_side: int

    @classmethod
    def of(cls, minutes: float | None, on_gpu: bool) -> Budget:
        if on_gpu:
            return cls(512, 256)
        if minutes is not None and minutes <= 20:
            return cls(128, 64)
        return cls(192, 96) if minutes is not None and minutes <= 90 else cls(256, 128)


@dataclass
class Planner:
    """Fills `fields` rule by rule. A field that the user set stands, and later rules build on it."""

    survey: Survey
    prints: Sequence[Fingerprint]
    budget: Budget
    feature_stride: int = 1
    overrides: Mapping[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def derive(self) -> Plan:
        check_plan_overrides(self.overrides)
        self.fields = {"labels": self.survey.labels, "traits": self.survey.traits, "space": self.prints[0].space}
        self._layers()
        self._intensities()
        symmetry = Symmetry.of(self.prints)
        self._flips(symmetry)
        self._resolution()
        self._slicing(symmetry)
        self._locating()
        if self.fields["space"] == "patient":
            self.fields["widest_mm"] = round(float(np.sqrt(self._extents()[:, 1:].prod(axis=1).max())), 1)
        return self._plan()

    def _plan(self) -> Plan:
        return overridden({"patch_size": (32, 32), **self.fields}, self.overrides)

    def _decide(self, reason: str, **fields: Any) -> None:
        self.fields.update(fields)
        given = [f"{key} is set to {self.overrides[key]}" for key in fields if key in self.overrides]
        self.reasons.append(f"{'; '.join(given)}." if given else reason)

    def _structures(self) -> dict[int, list[StructurePrint]]:
        """The structures that steer the plan. A body outline, which holds every tissue, does so only alone."""
        found = {v: [p.structures[v] for p in self.prints if v in p.structures] for v in self.survey.labels}
        drawn = {value: prints for value, prints in found.items() if prints}
        outlines = {value for value, traits in self.survey.traits.items() if traits.type == "EXTERNAL"}
        return {value: prints for value, prints in drawn.items() if value not in outlines} or drawn

    def _layers(self) -> None:
        labels = self.survey.labels
        layers = derive_layers(labels, list(self.survey.prints.values()))
        if len(layers) > 1:
            listed = "; ".join(", ".join(labels[value] for value in layer) for layer in layers)
            self._decide(f"Structures overlap, so they are learnt in {len(layers)} layers: {listed}.", layers=layers)

    def _intensities(self) -> None:
        count = max(print_.channels for print_ in self.prints)
        has_air = np.mean([print_.looks_like_ct for print_ in self.prints]) > 0.5
        declared = self.survey.dataset.modalities or [p.modality for p in self.prints if p.modality][:1]
        if self.fields["space"] == "picture":
            modalities = ["picture"] * count
        else:
            unstated = "CT" if has_air else "MR" if self.fields["space"] == "patient" else "unknown"
            modalities = [_modality(name, unstated) for name in (declared or [unstated]) * count][:count]
        modalities[0] = self.overrides.get("modality", modalities[0])
        self.fields.update(modality=modalities[0], image_channels=count, hounsfield=has_air and modalities[0] == "CT")
        self._series(modalities)
        channels: list[dict[str, Any]] = []
        for source, modality in enumerate(modalities):
            windows: Sequence[tuple[float, float] | None] = [None]
            if "window" in self.overrides and (modality == "CT" or "CT" not in modalities):
                windows = parse_windows(self.overrides["window"])
            elif modality == "CT":
                windows = self._ct_windows(source)
            elif source in self.fields["suv"]:
                windows = suv_windows(self._structures().values(), source)
            elif modality == "picture" and all(p.channels == 1 or p.highest <= 255 for p in self.prints) and count == 3:
                windows = [(0, 255)]
            channels += [{"source": source, "window": window} for window in windows]
        shown = [
            f"values from {c['window'][0]:g} to {c['window'][1]:g}" if c["window"] else "values scaled to each image"
            for c in channels
        ]
        kinds = " and ".join(dict.fromkeys(modalities))
        self._decide(
            f"The modality is {kinds}. The network sees {', and '.join(dict.fromkeys(shown))}.", channels=channels
        )
        croppable = self.fields["space"] != "picture" and count == 1 and self._labels_lie_in_body()
        if croppable and (self.fields["hounsfield"] or all(print_.lowest >= 0 for print_ in self.prints)):
            threshold = body_threshold(self.fields["hounsfield"])
            reason = f"Empty margins, with values up to {threshold:g}, are cut off, since no label lies there."
            self._decide(reason, body_threshold=threshold)

    def _series(self, modalities: Sequence[str]) -> None:
        self.fields["suv"] = suv_channels(list(self.survey.prints.values()))
        if choice := self.survey.dataset.series:
            known = tuple(modalities) if set(modalities) <= {"CT", "MR", "PT"} else ()
            shared = round(min(print_.shared_body for print_ in self.survey.prints.values()), 2)
            choice = replace(choice, labelled=choice.labelled or 0, modalities=known, shared_body=shared)
            grid = choice.names[choice.labelled or 0]
            self._decide(f"Channels: {', '.join(choice.names)}. Masks will lie on the series of {grid}.", series=choice)

    def _labels_lie_in_body(self) -> bool:
        """Only the structures that train count, so a couch does not. A margin may reach a little into the air."""
        for value in self.survey.labels:
            shares = [p.structures[value].share_in_body for p in self.prints if value in p.structures] or [1.0]
            if np.mean(shares) < 0.99 or min(shares) < 0.9:
                return False
        return True

    def _ct_windows(self, source: int) -> list[tuple[float, float]]:
        """A window over all structures, and a narrow one too if it would flatten the contrast of some."""
        ranges = np.array(
            [np.median([s.intensities[source] for s in found], axis=0) for found in self._structures().values()]
        )

        def around(rows: np.ndarray, low: int, high: int) -> tuple[float, float]:
            lowest, highest = rows[:, low].min(), rows[:, high].max()
            # The margin keeps what surrounds a structure distinct from it.
            margin = max(0.1 * (highest - lowest), 50)
            return round(lowest - margin), round(highest + margin)

        wide = around(ranges, 0, 3)
        widths = ranges[:, 2] - ranges[:, 1]
        narrow = around(ranges[widths <= 4 * max(widths.min(), 50)], 1, 2)
        return [wide, narrow] if 3 * (narrow[1] - narrow[0]) < wide[1] - wide[0] else [wide]

    def _flips(self, symmetry: Symmetry) -> None:
        # In a patient, up and front are never interchangeable, wherever the labels lie.
        candidates = (1, 2) if self.fields["space"] == "picture" else (2,)
        flips = [AXES[axis] for axis in candidates if not symmetry.lopsided[axis]]
        reason = (
            f"Training also mirrors the images along {' and '.join(flips)}, since the labels are symmetric."
            if flips
            else "Training never mirrors the images, since the labels have sides."
        )
        self._decide(reason, flips=flips)

    def _resolution(self) -> None:
        """As coarse as the budget asks, but fine enough for the narrowest structure and the network's stride."""
        thick = Counter(print_.thick_axis for print_ in self.prints)
        if thick[None] < len(self.prints) / 2 and (thick[1] or thick[2]):
            self._decide("Thick slices are taken as acquired, not re-cut as axial.", acquired_slices=True)
        pictures = self.fields["space"] == "picture"
        native = np.median([print_.spacing for print_ in self.prints], axis=0)
        extent = np.median(self._extents(), axis=0)
        side = float(np.sqrt(extent[1] * extent[2]))
        if pictures:
            # Pictures have no scale of their own, so widths count as shares of each picture's side.
            widths = [
                [
                    p.structures[v].width * side / np.sqrt(p.shape[1] * p.shape[2])
                    for p in self.prints
                    if v in p.structures
                ]
                for v in self._structures()
            ]
        else:
            widths = [[structure.width for structure in found] for found in self._structures().values()]
        width = min(float(np.median(found)) for found in widths)
        finest = float(np.sqrt(native[1] * native[2]))
        affordable = side / self.budget.slice_side
        pixel = max(finest, min(affordable, width / _PIXELS_PER_WIDTH), affordable / 4)
        if pictures and width > side / 16:
            # A target that can fill the frame is only recognised with the whole frame in view.
            pixel = max(pixel, side / (1.5 * self.budget.patch_side))
        # A network that works on a coarser grid needs about two of its cells across a narrow structure.
        enlargement = float(
            np.clip(2 * self.feature_stride * pixel / width, 1, min(self.feature_stride, _MOST_ENLARGED))
        )
        pixel = max(pixel / enlargement, min(pixel, _FINEST_ENLARGED * affordable))
        if pictures:
            size = [_multiple_of_16(length / pixel) for length in extent[1:]]
            self._decide(f"Images are scaled to about {size[0]} x {size[1]} pixels.", slice_size=size)
            return
        if 0.85 < pixel / finest < 1.15:
            pixel = finest
        in_plane = native[1:] * pixel / finest if max(native[1:]) < 1.5 * min(native[1:]) else np.array([pixel] * 2)
        spacing = [round(float(value), 4) for value in (max(native[0], pixel if pixel > finest else 0), *in_plane)]
        self._decide(
            f"The narrowest structure is {width:.3g} mm wide. The model's voxels are {_in_mm(spacing)} (z, y, x), "
            f"and the scans' are {_in_mm(native)}.",
            spacing=spacing,
            interpolate_slices=bool(native[0] < THICK_SLICE_RATIO * max(pixel, finest)),
        )

    def _extents(self) -> np.ndarray:
        """Per case, the (z, y, x) size in mm of what the network will see."""
        cropped = self._plan().body_threshold is not None
        return np.array([np.multiply(p.body_shape if cropped else p.shape, p.spacing) for p in self.prints])

    def _slicing(self, symmetry: Symmetry) -> None:
        plan = self._plan()
        size = np.median(self._extents(), axis=0) / plan.spacing
        if plan.slice_size:
            size[1:] = plan.slice_size
        planes, neighbours = ["axial"], 0
        if plan.space != "picture" and size[0] >= 3:
            native = np.median([print_.spacing for print_ in self.prints], axis=0)
            pixel = max(min(plan.spacing[1:]), min(native[1:]))
            ratio = plan.spacing[0] / pixel
            neighbours = 2 if ratio <= 1.5 else 1 if ratio <= 4 else 0
            # Where a patch shows only a small part of a slice, time is better spent on one plane.
            compact = size.min() >= 24 and size.max() <= min(1.5 * self.budget.patch_side, _LARGEST_MULTI_PLANE_SIDE)
            if compact and 0.8 <= ratio <= 1.25 and plan.space == "patient" and not plan.slice_size:
                # A sagittal slice does not show which side it is from.
                planes = ["axial", "coronal"] if symmetry.has_left_and_right else ["axial", "coronal", "sagittal"]
        self._decide(f"The network works on these slices: {', '.join(planes)}.", planes=planes)
        self._decide(f"It sees each slice with {neighbours or 'no'} more on either side.", neighbours=neighbours)
        if self._plan().planes != ["axial"]:
            size[1:] = size.max()
        # Slices a little above the budget are taken whole: context is worth more than the saving.
        whole = np.sqrt(size[1] * size[2]) <= 1.6 * self.budget.patch_side and plan.space == "picture"
        largest = np.inf if whole else self.budget.patch_side
        patch = [_multiple_of_16(min(length, largest)) for length in size[1:]]
        self._decide(f"It takes patches of {patch[0]} x {patch[1]} pixels at a time.", patch_size=patch)

    def _locating(self) -> None:
        plan, drawn = self._plan(), self._structures()
        if locating := derive_locating(plan, self._extents(), drawn):
            self._decide(f"A coarse pass at {_in_mm(locating)} locates the structures first.", locating=locating)


def _modality(name: str, unstated: str) -> str:
    """Data sets name channels freely: `CT`, `MRI`, `T2`, `FLAIR`, `PET`."""
    name = name_key(str(name)).upper()
    if name in ("PET", "PT", "SUV"):
        return "PT"
    return "CT" if name in ("CT", "CTA", "CBCT") else "US" if name == "US" else "MR" if name[:2] == "MR" else unstated


def _in_mm(spacing: Iterable[float]) -> str:
    return f"{' x '.join(f'{value:.3g}' for value in spacing)} mm"


def _multiple_of_16(length: float) -> int:
    return int(np.clip(16 * np.ceil(length / 16 - 0.25), 32, 2048))
