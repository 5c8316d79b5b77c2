"""The Python API: what it takes, and how its results show."""

import base64
import re

import cv2
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch
from IPython.core.interactiveshell import InteractiveShell
from monai.data import MetaTensor
from monai.transforms import LoadImage
from support import reoriented, rows, save_nifti

import slicewise
from slicewise_data.datasets import phantom


@pytest.fixture(scope="module")
def loaded(model):
    return slicewise.load(model)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """Stored so that no mix-up of axes, or of LPS with RAS, can cancel out."""
    image = phantom.abdomen(20, (60, 64, 30))[0]
    turned = reoriented(image.voxels[0], image.affine, (1, 2, 0), (True, False, False))
    return save_nifti(*turned, tmp_path_factory.mktemp("python") / "scan.nii.gz")


@pytest.fixture(scope="module")
def mask(loaded, scan):
    return loaded.segment(scan)


@pytest.fixture
def notebook(monkeypatch):
    """What IPython would send to a notebook, in order."""
    shell, outputs = InteractiveShell.instance(), []
    monkeypatch.setattr(shell, "kernel", object(), raising=False)
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: outputs.append(data))
    yield outputs
    InteractiveShell.clear_instance()


def itk_image(path):
    import itk

    return itk.imread(str(path), imageio=itk.NiftiImageIO.New())


READERS = {
    "nibabel": nib.load,
    "SimpleITK": sitk.ReadImage,
    "ITK": itk_image,
    "MetaTensor": LoadImage(),
    "channel first": LoadImage(ensure_channel_first=True),
}


@pytest.mark.parametrize("library", READERS)
def test_an_image_gives_the_mask_of_its_file_and_needs_an_orientation(library, loaded, scan, mask, tmp_path):
    found = loaded.segment(READERS[library](scan))
    assert mask["liver"].any() and np.array_equal(found.voxels, mask.voxels)
    assert np.allclose(found.affine, mask.affine, atol=1e-3)
    unoriented = save_nifti(np.ones((8, 8, 8), np.int16), None, tmp_path / "a.nii")
    with pytest.raises(slicewise.SlicewiseError, match="no orientation"):
        loaded.segment(READERS[library](unoriented))


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (np.zeros((8, 8, 8)), r"slicewise.Volume\(array, affine\)"),
        (torch.zeros(8, 8, 8), r"slicewise.Volume\(array, affine\)"),
        (MetaTensor(torch.zeros(1, 8, 8, 8)), "no geometry"),
        (sitk.Image(8, 8, sitk.sitkInt16), "2 dimensions"),
        (None, "is not one scan"),
    ],
)
def test_what_has_no_geometry_is_refused_with_advice(loaded, given, advice):
    with pytest.raises(slicewise.SlicewiseError, match=advice):
        loaded.segment(given)


def test_a_mask_prints_its_structures_and_draws_itself_over_its_scan(mask, notebook):
    from IPython.display import display

    frame = mask.to_dataframe().set_index("structure")
    assert frame.loc["liver", "volume_ml"] == pytest.approx(mask["liver"].sum() * mask.voxel_ml)
    assert re.search(rf"^liver +1 +{frame.loc['liver', 'volume_ml']:.1f} +0\.\d+$", str(mask), re.M)
    display(mask)
    jpeg = base64.b64decode(re.search(r'base64,([^"]+)', notebook[0]["text/html"])[1])
    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB).astype(int)
    is_grey = np.ptp(picture, axis=2) < 10
    assert (is_grey & (picture[..., 0] > 60)).mean() > 0.1 and (picture[..., 0] - picture[..., 1] > 50).mean() > 0.01


def test_check_and_evaluate_print_and_turn_into_data_frames(model, dataset, tmp_path):
    checked = slicewise.check(dataset, tmp_path)
    assert list(checked.to_dataframe()["structure"]) == list(checked.labels.values()) and "6 cases" in str(checked)
    assert checked[0]["median_ml"] == pytest.approx(checked.cases.to_dataframe()["liver_ml"].median())
    scores = slicewise.evaluate(model, dataset, tmp_path)
    for table, name in ((scores, "summary.csv"), (scores.scores, "scores.csv")):
        pd.testing.assert_frame_equal(table.to_dataframe(), pd.read_csv(tmp_path / name), atol=1e-5)
    assert f"{float(rows(tmp_path / 'summary.csv')[0]['dice']):.3f}" in str(scores).splitlines()[2]
    assert "<td>liver</td>" in scores._repr_html_()


def test_training_shows_its_progress_in_a_notebook(dataset, tmp_path, notebook):
    slicewise.train("s_mlp", dataset, tmp_path / "m", steps=2, batch_size=2, plan={"patch_size": [32, 32]})
    assert "step 1," in notebook[1]["text/plain"] and '<progress value="1.000">' in notebook[-1]["text/html"]
