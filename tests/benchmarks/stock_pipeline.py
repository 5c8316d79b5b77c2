"""The peer for inference: the model zoo's spleen pipeline, with a slicewise bundle's weights, planes and spacing.

    python stock_pipeline.py [--argmax_first] MODEL INPUT OUTPUT

INPUT is a folder of NIfTI files, or of folders that each hold a DICOM series. It prints the seconds per volume.
"""

import sys
import time
from pathlib import Path

import torch
from monai import transforms
from monai.inferers import SliceInferer

from slicewise.inference.torch_runtime import load_network
from slicewise.plan.plan import PLANE_AXES
from slicewise.store.bundle import Bundle


def main(model, source, output, argmax_first):
    bundle = Bundle.find(model)
    plan, network = bundle.plan(), load_network(bundle)
    preprocessing = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "SAR"),
            transforms.Spacingd("image", plan.spacing, mode="bilinear"),
        ]
    )
    scalings = [
        transforms.ScaleIntensityRange(*channel.window, *plan.window_range, clip=True)
        if channel.window
        else transforms.NormalizeIntensity()
        for channel in plan.channels
    ]
    argmax = transforms.AsDiscreted("pred", argmax=True)
    invert = transforms.Invertd("pred", preprocessing, orig_keys="image", nearest_interp=argmax_first)
    save = transforms.SaveImaged(
        "pred", output_dir=output, output_postfix="", separate_folder=False, resample=False, output_dtype="uint8"
    )
    steps = [argmax, invert] if argmax_first else [invert, argmax]
    postprocessing = transforms.Compose([transforms.Activationsd("pred", softmax=True), *steps, save])

    scans, began = sorted(source.iterdir()), time.perf_counter()
    for scan in scans:
        data = preprocessing({"image": str(scan)})
        image, logits = torch.cat([scale(data["image"]).as_tensor() for scale in scalings]), 0
        for axis in map(PLANE_AXES.get, plan.planes):
            slices = torch.arange(image.shape[axis + 1])
            offsets = range(-plan.neighbours, plan.neighbours + 1)
            stacked = torch.cat(
                [image.index_select(axis + 1, (slices + offset).clamp(0, slices[-1])) for offset in offsets]
            )
            inferer = SliceInferer(
                spatial_dim=axis, roi_size=plan.patch_size, sw_batch_size=4, overlap=0.25, cval=plan.fill[0]
            )
            with torch.inference_mode():
                logits = logits + inferer(stacked[None], network)[0]
        postprocessing({**data, "pred": logits.clone() / len(plan.planes)})
    print((time.perf_counter() - began) / len(scans))


if __name__ == "__main__":
    main(sys.argv[-3], Path(sys.argv[-2]), sys.argv[-1], "--argmax_first" in sys.argv)
