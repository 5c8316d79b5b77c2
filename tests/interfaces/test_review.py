"""The reports of `segment`, `check` and `evaluate`, used in a browser."""

import re
import shutil

import numpy as np
import pytest
from browser import chromium, column, listing, open_row, shown, tab, where
from support import reoriented, rows, save_nifti, slicewise, small_case, write_annotated, write_study

from slicewise.batch.ledger import Entry, Record
from slicewise.batch.report import write_report
from slicewise_data.core.anatomy import colour_of

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    """Two scans that are done, one of them with its RTSTRUCT, an MR and a damaged file. The folder was moved since."""
    root = tmp_path_factory.mktemp("review")
    write_study(root / "in/a", 30, SeriesDescription=MARKUP, StudyDate="20240305")
    write_annotated(root / "in/b", *small_case(31, (72, 72, 36)), 31)
    write_study(root / "in/mr", 5, (16, 16, 4), Modality="MR")
    (root / "in/broken.nii.gz").write_bytes(b"\x1f\x8b no")
    slicewise("segment", model, root / "in", "--output_dir", root / "out", "--formats", "nifti").refused(status=1)
    return (root / "out").rename(root / "moved #1")


def test_the_table_lists_scans_worst_first_and_sorts_and_filters(page, results):
    page.goto((results / "report.html").as_uri())
    assert column(page, "Status") == ["failed", "done", "done", "skipped"] and len(rows(results)) == 5
    assert "1 RTSTRUCT" in page.inner_text("body") and "2 done, 1 skipped and 1 failed" in page.inner_text("body")
    done = sorted((row for row in rows(results) if row["status"] == "done"), key=lambda row: row["confidence"])
    assert column(page, "Patient")[1:3] == [row["patient_id"] for row in done]
    assert MARKUP in column(page, "Description") and "2024-03-05" in column(page, "Date")
    small, large = sorted(float(row["liver_volume_ml"]) for row in done)
    for expected in ([small, large], [large, small]):
        page.get_by_role("button", name="liver").click()
        assert list(map(float, column(page, "liver")[:2])) == pytest.approx(expected, abs=0.5)
    for text, count in ((f"liver < {(small + large) / 2}", 1), ("conf > 0.1, 2024-03", 1), ("IS mr", 1), ("", 4)):
        page.fill("#filter", text)
        assert len(column(page, "Status")) == count


def test_the_viewer_scrolls_and_switches_outlines(page, results):
    page.goto((results / "report.html").as_uri())
    open_row(page, 1)
    first, number = shown(page), int(page.inner_text("#slice").split()[1])
    liver, spleen = (where(first, colour_of(value))[1] for value in (1, 2))
    # The patient's right is on the viewer's left.
    assert len(liver) > 100 and len(spleen) > 100 and np.median(liver) < np.median(spleen)

    page.keyboard.press("ArrowUp")
    assert page.inner_text("#slice") == f"Slice {number + 1} of 36" and (shown(page) != first).any()
    page.hover("#stack")
    page.mouse.wheel(0, 100)
    page.get_by_text(f"Slice {number} of 36").wait_for()
    page.uncheck("[aria-label='Show liver']")
    assert [bool(len(where(shown(page), colour_of(value))[0])) for value in (1, 2)] == [False, True]
    page.keyboard.press("o")
    assert not len(where(shown(page), colour_of(2))[0])

    page.keyboard.press("ArrowLeft")
    assert "cannot read broken.nii.gz" in page.inner_text("#remarks") and page.is_hidden("#stack")
    page.keyboard.press("Escape")
    assert page.is_hidden("#viewer")


def test_a_page_that_was_copied_alone_says_where_its_slices_are(page, results, tmp_path):
    page.goto(shutil.copy(results / "report.html", tmp_path / "alone.html").as_uri())
    page.locator("#scans tbody tr").nth(1).click()
    page.get_by_text("Open this page in the folder where it was written").wait_for()


def test_5000_results_make_a_small_page_that_lays_out_few_rows(page, tmp_path):
    def result(number):
        row = {"input": f"1.2.{number:060}", "status": "done", "reason": "", "confidence": 1 - number / 5000}
        for name in "abcdefgh":
            row |= {f"{name}_volume_ml": number / 7, f"{name}_mean_intensity": 40.5, f"{name}_confidence": 0.9}
        return row | {"patient_id": f"P{number}"}, Entry(tmp_path, tmp_path / "none.json", Record())

    write_report(tmp_path / "report.html", [result(number) for number in range(5000)])
    assert (tmp_path / "report.html").stat().st_size < 6e6
    page.goto((tmp_path / "report.html").as_uri())
    assert column(page, "Patient")[0] == "P4999" and len(column(page, "Patient")) == 100
    page.locator("#scans tbody tr").last.scroll_into_view_if_needed()
    page.mouse.move(300, 500)
    page.mouse.wheel(0, 2000)
    page.get_by_text("P4850", exact=True).wait_for()
    page.fill("#filter", "P123 done")
    assert sorted(column(page, "Patient")) == ["P123", *(f"P123{digit}" for digit in range(10))]


def test_outlines_lie_on_their_structure_and_show_on_bone(page, tmp_path):
    """A block of bone in a far corner of air, stored in another orientation, is its own label."""
    image = np.full((100, 100, 40), -1000, np.int16)
    image[70:80, 10:16, 30:33] = 1000
    for folder, voxels in (("images", image), ("labels", np.uint8(image > 0))):
        turned = reoriented(voxels, np.diag([2.0, 2, 3, 1]), (2, 0, 1), (True, False, True))
        save_nifti(*turned, tmp_path / f"data/{folder}/a.nii.gz")
    slicewise("check", tmp_path / "data", "--output_dir", tmp_path).succeeded()
    page.goto((tmp_path / "check.html").as_uri())
    assert column(page, "foreground") == ["2.16"]
    page.get_by_alt_text("The label over the scan").click()
    page.locator("#stack").wait_for()
    page.keyboard.press("PageDown")
    page.locator("#structures button").click()
    assert page.inner_text("#slice") == "Slice 31 of 40"
    outlined = shown(page)
    page.keyboard.press("o")
    outline, bone = where(outlined, colour_of(1)), np.nonzero(shown(page).min(axis=2) > 128)
    for own, expected in zip(outline, bone, strict=True):
        assert (own.min(), own.max()) == pytest.approx((expected.min(), expected.max()), abs=3)
    # It is 20 mm of 200 wide, and fills far more of the picture.
    assert np.ptp(outline[1]) > outlined.shape[1] / 4
    across = outlined[int(np.median(outline[0])), outline[1].min() : outline[1].min() + 12]
    assert across.max(axis=1).min() < 160 and across[-1].min() > 200


def test_evaluate_shows_volume_errors_and_its_worst_case_with_the_labels(page, tmp_path):
    for seed, name in enumerate(("exact", "too_small")):
        image, labels = small_case(seed)
        liver = np.uint8(labels[1])
        save_nifti(image.voxels[0], image.affine, tmp_path / f"data/images/{name}.nii.gz")
        save_nifti(liver, image.affine, tmp_path / f"data/labels/{name}.nii.gz")
        mask = liver & np.roll(liver, 3 * seed, axis=1)
        save_nifti(mask, image.affine, tmp_path / f"masks/{name}.nii.gz")
    slicewise("evaluate", tmp_path / "masks", "--dataset_dir", tmp_path / "data", "--output_dir", tmp_path).succeeded()
    lost, row = int(liver.sum() - mask.sum()), rows(tmp_path / "scores.csv")[1]
    assert float(row["volume_error_ml"]) == pytest.approx(-lost * labels.voxel_ml, rel=1e-4)
    assert float(row["volume_error_percent"]) == pytest.approx(-100 * lost / liver.sum())
    page.goto((tmp_path / "report.html").as_uri())
    summary = page.locator("table").first.inner_text()
    assert f"{-50 * lost / liver.sum():.1f}" in summary and not re.search("Specificity|Accuracy|AUC", summary)
    assert column(page, "Case") == ["too_small", "exact"]
    open_row(page)
    both = shown(page)
    page.uncheck("#references")
    white = [len(where(picture, (255, 255, 255))[0]) for picture in (both, shown(page))]
    assert white[0] > white[1] + 100 and len(where(both, colour_of(1))[0]) > 100


def test_the_check_page_names_no_patient_through_a_path(tmp_path):
    write_annotated(tmp_path / "data/Müller Erika", *small_case(0), 0)
    write_study(tmp_path / "data/Schmidt Hans", 1, (16, 16, 4))
    (tmp_path / "data/Müller Erika/Erika.dcm").write_bytes(b"")
    result = slicewise("check", tmp_path / "data", "--output_dir", tmp_path)
    assert result.status == 1 and "Erika.dcm" in result.err
    assert not re.search("Müller|Erika|Schmidt", (tmp_path / "check.html").read_text("utf-8"))
    assert len(listing(tmp_path / "check.html")["lines"]) == 1


def test_masks_beside_dicom_do_not_bring_the_patients_name_into_a_report(model, tmp_path):
    for seed, (folder, name) in enumerate((("Mueller Erika", "Müller^Erika"), ("patient_2", "Anonymous^Patient"))):
        image, labels = small_case(seed)
        tags = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": name}
        write_study(tmp_path / "data" / folder / "dicom", seed, image.shape, **tags)
        save_nifti(np.uint8(labels[1]), labels.affine, tmp_path / "data" / folder / "masks/liver.nii.gz")
    data = tmp_path / "data"
    for call in (["check", data], ["evaluate", model, "--dataset_dir", data], ["segment", model, data]):
        slicewise(*call, "--output_dir", tmp_path / call[0]).succeeded()
        text = "".join(path.read_text("utf-8") for path in (tmp_path / call[0]).glob("[!.]*.[ch][st]*"))
        assert "patient_2" in text and not re.search("M(ü|ue)ller|Erika", text)
