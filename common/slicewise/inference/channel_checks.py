"""Whether a scan's channels are what the model learnt from."""

import numpy as np

from slicewise.plan.plan import Plan
from slicewise_data.core.errors import InputError
from slicewise_data.core.volume import SUV, Volume

_COVERAGE_LEEWAY = 0.1
# Only a few voxels, in a bladder or at the injection, ever reach this SUV. In Bq/mL, all tissue does.
_HIGHEST_SUV = 200


def check_channels(volume: Volume, plan: Plan) -> None:
    """Refuse a PET in other units than the model's windows, and channels that cover too little of each other."""
    if plan.series and volume.shared_body < plan.series.shared_body - _COVERAGE_LEEWAY:
        raise InputError(
            f"its series have only {volume.shared_body:.0%} of the body in common, but those of the training scans had "
            f"{plan.series.shared_body:.0%} or more; are slices missing?"
        )
    for source in plan.suv:
        if volume.quantities and volume.quantities[source].units != SUV:
            raise InputError(f"the model needs SUV, which the PET does not give: {volume.quantities[source].obstacle}")
        if not volume.quantities and np.percentile(volume.voxels[source, ::2, ::2, ::2], 99) > _HIGHEST_SUV:
            raise InputError("the model needs SUV, but the PET's values are far higher; convert it from DICOM again")
    for channel in plan.channels if volume.quantities else ():
        is_for_activity = channel.window and channel.window[1] > _HIGHEST_SUV and channel.source not in plan.suv
        if is_for_activity and volume.quantities[channel.source].units == SUV:
            raise InputError("the PET is in SUV, but the model's window is for Bq/mL; train it again")
