"""The pages that are read from top to bottom, followed in that order, and the links between all pages."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import support
from browser import viewable

import slicewise

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S)


def test_the_tutorial_leads_from_real_scans_to_reviewed_results(public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Task04_Hippocampus").symlink_to(public_data / "hippocampus")
    printed = {}
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        program, *words = shlex.split(line)
        if program == "slicewise":
            printed[words[0]] = support.slicewise(*words, *["--steps", 60] * (words[0] == "train")).succeeded().out
        else:
            subprocess.run(line, shell=True, check=True)
    assert printed["check"] in blocks("tutorial.md", "text")
    assert [row["status"] for row in support.rows(Path("results"))] == ["done"] * 10
    assert viewable(Path("results/report.html")) == viewable(Path("scores/report.html")) == 10
    assert all(float(row["dice"]) > 0.6 for row in support.rows(Path("scores/summary.csv")))


def test_the_python_page_runs_as_one_program(model, dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("DATASET").symlink_to(dataset)
    shutil.copy(dataset / "imagesTs/unseen_20.nii.gz", "scan.nii.gz")
    names = {}
    for block in blocks("python.md", "python"):
        exec(re.sub(r"minutes=\d+", r"\g<0>, steps=2", block), names)
        if "slicewise.train(" in block:
            # Two steps have shown that it runs. What follows needs a model that finds something.
            shutil.rmtree("MODEL")
            shutil.copytree(model, "MODEL")
    printed = capsys.readouterr().out
    assert "all its voxels have one value" in printed and isinstance(names["ensemble"], slicewise.Model)
    assert support.dice(names["liver"], support.voxels(dataset / "labelsTs/unseen_20.nii.gz") == 1) > 0.8
    assert names["labels"].GetSize() == names["image"].GetSize()
    for shown in blocks("python.md", "text"):
        (columns,) = re.findall("^structure .*", shown, re.M)
        assert columns.split() in [line.split() for line in printed.splitlines()]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_a_page_is_listed_and_its_links_lead_somewhere(page):
    assert page.parent == ROOT or f"(docs/{page.name})" in (ROOT / "README.md").read_text("utf-8")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
