"""CT windows and per-volume normalisation."""

from dataclasses import dataclass

import numpy as np

from slicewise.plan.plan import Channel, Plan

_SAMPLE_VOXELS = 500_000


@dataclass(frozen=True)
class Scaling:
    """Clips to `low` and `high`, then applies `gain` and `offset`."""

    low: float
    high: float
    gain: float
    offset: float

    @classmethod
    def of(cls, voxels: np.ndarray, channel: Channel, plan: Plan) -> Scaling:
        """The plan's window, or else zero mean and unit variance for these (z, y, x) voxels."""
        if channel.window:
            (low, high), (bottom, top) = channel.window, plan.window_range
            gain = (top - bottom) / (high - low)
            return cls(low, high, gain, bottom - gain * low)
        step = max(1, round((voxels[0].size * min(len(voxels), 64) / _SAMPLE_VOXELS) ** 0.5))
        sample = voxels[:: len(voxels) // 64 + 1, ::step, ::step].astype(np.float64).ravel()
        # Masking or padding with zeros must not change how the tissue is scaled.
        tissue = sample[sample != 0] if plan.space != "picture" and len(np.unique(sample)) > 2 else sample
        # A few very bright voxels, from vessels or artefacts, must not either.
        low, high = float(sample.min()), float(np.percentile(tissue, 99.9))
        high = high if high > low else float(sample.max())
        tissue = tissue.clip(low, high)
        gain = 1 / (float(tissue.std()) or 1.0)
        return cls(low, high, gain, -gain * float(tissue.mean()))

    def __call__(self, voxels: np.ndarray) -> np.ndarray:
        """The scaled voxels, as float32."""
        scaled = voxels.astype(np.float32, order="C")
        scaled.clip(self.low, self.high, out=scaled)
        scaled *= self.gain
        scaled += self.offset
        return scaled
