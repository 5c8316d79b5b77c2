"""The page that `slicewise evaluate` writes: the summary, a table of the cases, and a viewer for the worst."""

from collections.abc import Mapping, Sequence
from typing import Any

from slicewise.evaluation.cases import CaseScores
from slicewise.reports.listing import Cell, Column, Line, Listing
from slicewise.reports.pages import render
from slicewise_data.core.anatomy import Colour, hex_colour
from slicewise_data.core.volume import Space

WORST_SHOWN = 12


def evaluation_page(cases: Sequence[CaseScores], colours: Mapping[str, Colour], space: Space, **values: Any) -> str:
    """`colours` holds each structure that was scored. The other keywords go to the template."""
    unit = "mm" if space == "patient" else "pixels"
    metrics = _metrics(space, unit)
    if any("agreement" in row for row in values["summary"]):
        metrics["agreement"] = Column("Agreement with partial labels", digits=3)
    in_viewer = ("dice", "hd95_mm", "volume_error_percent")
    dice = metrics["dice"]
    listing = Listing(
        [
            Column("Case"),
            dice._replace(title="Mean Dice"),
            *(dice._replace(title=name, unit="Dice", colour=hex_colour(colour)) for name, colour in colours.items()),
            Column("Remarks"),
        ],
        [metrics[name] for name in in_viewer],
        [_line(case, colours, in_viewer) for case in sorted(cases, key=lambda case: case.rank)],
        no_slices=f"Only the {WORST_SHOWN} worst cases have slices.",
    )
    return render("evaluation.html", listing=listing, metrics=metrics, colours=colours, unit=unit, **values)


def _metrics(space: Space, unit: str) -> dict[str, Column]:
    size = "Area" if space == "picture" else "Volume"
    metrics = {
        "dice": Column("Dice", digits=3, is_score=True),
        "iou": Column("IoU", digits=3),
        "hd95_mm": Column("HD95", unit, 1),
        "surface_dice": Column("Surface Dice", digits=3),
        "sensitivity": Column("Sensitivity", digits=3),
        "volume_error_percent": Column(f"{size} error", "%", 1),
        "absolute_volume_error_percent": Column("Absolute error", "%", 1),
    }
    if space == "picture":
        # In a volume nearly every voxel is background, so that these are 1.000 for any mask.
        metrics["specificity"] = Column("Specificity", digits=3)
        metrics["accuracy"] = Column("Accuracy", digits=3)
        metrics["auc"] = Column("AUC", digits=3)
    return metrics


def _line(case: CaseScores, colours: Mapping[str, Colour], in_viewer: Sequence[str]) -> Line:
    rows = {row["structure"]: row for row in case.rows if row["outcome"] != "absent"}
    failures = [f"{name} {row['outcome']}" for name, row in rows.items() if row["outcome"] != "found"]
    failures += [
        f"{name} agrees {row['agreement']:.3f} with {row['scored_on']}"
        for name, row in rows.items()
        if row["scored_on"]
    ]
    failures += [f"used in {case.seen_in}"] if case.seen_in else []
    remark = case.error or ", ".join(failures)
    dices: list[Cell] = [rows[name]["dice"] if name in rows else None for name in colours]
    return Line(
        [case.name, case.dice, *dices, remark],
        title=case.name if case.dice is None else f"{case.name} · Dice {case.dice:.3f}",
        remarks=[remark] if remark else [],
        has_failed=bool(case.error),
        structures=[[name, hex_colour(colours[name]), *map(row.get, in_viewer)] for name, row in rows.items()],
        slices=case.slices,
    )
