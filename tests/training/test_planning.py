"""The plan's rules, on stand-ins for kinds of data that differ from the public sets."""

import numpy as np
import pytest
from support import reoriented

from slicewise.plan.rules import Budget, Planner
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case, Dataset, phantom
from slicewise_data.datasets.survey import survey


def plan_for(pairs, stride=1, minutes=10, **overrides):
    cases = [Case(str(number), (), lambda _, pair=pair: pair, str(number)) for number, pair in enumerate(pairs)]
    surveyed = survey(Dataset("test", cases))
    surveyed.raise_problems()
    return Planner(surveyed, list(surveyed.prints.values()), Budget.of(minutes, False), stride, overrides).derive()


def balls(shape, spacing, centres, radius, space="patient"):
    grids = [(grid - (size - 1) / 2) * step for grid, size, step in zip(np.indices(shape), shape, spacing, strict=True)]
    labels = np.zeros(shape, np.uint8)
    for value, centre in enumerate(centres, start=1):
        labels[sum((grid - at) ** 2 for grid, at in zip(grids, centre, strict=True)) < radius**2] = value
    affine = np.diag([*spacing, 1.0])
    return Volume(100.0 + 50 * labels, affine, space=space), Structures(labels, affine)


def test_large_ct_is_made_coarser_for_a_short_run_and_kept_finer_for_a_long_one():
    pairs = [phantom.abdomen(0, (512, 512, 20))]
    short, long = plan_for(pairs), plan_for(pairs, minutes=None)
    assert 1.8 < short.spacing[1] < 3 and long.spacing[1] < short.spacing[1] / 1.5
    assert (short.modality, short.body_threshold, short.planes, short.flips) == ("CT", -500, ["axial"], [])
    low, high = short.channels[0].window
    assert low < 30 and 175 < high < 400


def test_thick_slice_mr_is_sliced_as_acquired_whichever_way_it_lies():
    image, labels = balls((90, 90, 9), (1.5, 1.5, 10), [(0, 0, 0)], 25)
    turned = np.eye(4)[[2, 1, 0, 3]] @ image.affine
    plan = plan_for(
        [(image, labels), *((Volume(image.voxels + n, turned), Structures(labels.voxels, turned)) for n in (1, 2))]
    )
    assert (plan.acquired_slices, plan.interpolate_slices, plan.planes, plan.neighbours) == (True, False, ["axial"], 0)
    assert plan.spacing == (10, 1.5, 1.5) and plan.channels[0].window is None


def test_flips_and_sagittal_slices_need_labels_without_sides():
    either_side = plan_for([balls((40, 40, 40), (1, 1, 1), [(side, 0, 0)], 6) for side in (-10, 10, -9, 9)])
    paired = plan_for([balls((40, 40, 40), (1, 1, 1), [(-10, 0, 0), (10, 0, 0)], 6)])
    assert (either_side.flips, either_side.planes) == (["x"], ["axial", "coronal", "sagittal"])
    assert (paired.flips, paired.planes) == ([], ["axial", "coronal"])


def test_narrow_structures_are_enlarged_for_a_coarse_network():
    pairs = [balls((40, 40, 40), (1, 1, 1), [(0, 0, 0)], 2.5)]
    assert plan_for(pairs).spacing[1] == 1 and plan_for(pairs, stride=4).spacing[1] < 0.7


def test_a_wide_scan_is_enlarged_only_as_far_as_its_patches_keep_their_context():
    pairs = [balls((256, 256, 16), (1, 1, 1), [(0, 0, 0)], 3)]
    plain, coarse = (plan_for(pairs, stride).spacing[1] for stride in (1, 4))
    # The budget affords pixels of 2 mm.
    assert coarse == pytest.approx(1.2) and coarse > plain / 1.7


def test_photograph_with_a_large_target_is_seen_whole():
    plan = plan_for([balls((600, 450, 1), (1, 1, 1), [(0, 0, 0)], 150, "picture")])
    assert plan.patch_size == plan.slice_size and max(plan.patch_size) <= 128


def test_plan_does_not_depend_on_how_scans_are_stored():
    image, labels = phantom.abdomen(0)
    (voxels, affine), (values, _) = (
        reoriented(array, image.affine, (2, 0, 1), (True, False, True)) for array in (image.voxels[0], labels.voxels)
    )
    assert plan_for([(Volume(voxels, affine, "CT"), Structures(values, affine, labels.names))]) == plan_for(
        [(image, labels)]
    )


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ("lung", [(-1350, 150)]),
        ("brain, Bone", [(0, 80), (-500, 1300)]),
        ([-1, 5], [(-1, 5)]),
        (["abdomen", [0, 9]], [(-160, 240), (0, 9)]),
    ],
)
def test_windows_can_be_chosen(window, expected):
    assert [channel.window for channel in plan_for([phantom.abdomen(0)], window=window).channels] == expected


def test_a_coarse_pass_is_planned_only_for_wide_scans_whose_structures_it_can_see():
    def locating(shape, radius, name="kidney"):
        image, labels = balls(shape, (1, 1, 2), [(0, 0, 0)], radius)
        named = Structures(labels.voxels, labels.affine, {1: name})
        return plan_for([(image, named)], spacing=(2, 1, 1), patch_size=(32, 32)).locating

    assert locating((128, 128, 60), 12) == (4, 4, 4)
    assert locating((72, 72, 60), 12) and locating((64, 64, 60), 12) is None
    assert locating((128, 128, 60), 1.5) is None and locating((128, 128, 60), 12, "tumour") is None


@pytest.mark.parametrize(("name", "threshold"), [("CouchSurface", -500), ("balloon", None)])
def test_only_a_structure_that_trains_keeps_the_air_around_the_body(name, threshold):
    image, labels = phantom.abdomen(0, (64, 64, 12))
    drawn = labels.voxels.copy()
    drawn[:2, :2] = 9
    image.voxels[:, :6] = -1000
    assert plan_for([(image, Structures(drawn, labels.affine, labels.names | {9: name}))]).body_threshold == threshold
