"""Writing a mask, and its measurements, as DICOM objects."""

from pathlib import Path

from slicewise.batch.ledger import Row
from slicewise.batch.measurements import channel_names, measurement_columns
from slicewise.plan.plan import Plan
from slicewise_data.core.errors import NotApplicableError
from slicewise_data.core.volume import Volume
from slicewise_data.dicom.derived import DerivedMask


def write_dicom(kind: str, derived: DerivedMask, path: Path) -> None:
    """Write a SEG or an RTSTRUCT."""
    # highdicom is slow to import.
    if kind == "seg":
        from slicewise_data.dicom.seg_writer import write_seg

        write_seg(derived, path)
    else:
        from slicewise_data.dicom.rtstruct_writer import write_rtstruct

        write_rtstruct(derived, path)


def write_measurements(derived: DerivedMask, volume: Volume, plan: Plan, row: Row, seg: Path, path: Path) -> None:
    """Write the figures of a row as a structured report, which refers to the SEG at `seg`."""
    from slicewise_data.dicom.sr_writer import Figures, Mean, write_sr

    if not seg.exists():
        raise NotApplicableError("it refers to the SEG, and there is none")
    modalities = plan.series.modalities if plan.series else [volume.modality]
    figures = {}
    for value, name in derived.labels.names.items():
        size, *means = (row[column] for column in measurement_columns([name], "patient", channel_names(plan)))
        found = [
            Mean(mean, quantity.units, modality, quantity.name)
            for mean, quantity, modality in zip(means, volume.quantities, modalities, strict=True)
            if mean is not None
        ]
        figures[value] = Figures(size, found, row[f"{name}_confidence"])
    write_sr(derived, figures, path)
