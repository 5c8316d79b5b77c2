"""The commands that the README and docs show."""

import re
import shlex
import shutil
from pathlib import Path

import monai.bundle
import pytest
from fire.parser import DefaultParseValue
from support import rows, slicewise, small_case, write_annotated

from slicewise.cli.parser import make_parser

ROOT = Path(__file__).parents[2]
# test_guides.py follows the tutorial, on real scans.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/tutorial.md"})]
# These need minutes, a server or a checkpoint. Other tests run them; here their options are checked.
SLOW = re.compile(r"slicewise (compare|crossvalidate|import|label|listen|demo)|https://|--send ")


def commands(page):
    lines = "".join(re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.M | re.S)).splitlines()
    return [line for line in lines if line.startswith(("slicewise ", "python -m monai.bundle run"))]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run_as_shown(page, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        write_annotated(tmp_path / f"DATASET/{seed}", *small_case(seed), seed)
    shutil.copytree(model, "OLD_MODEL")
    Path("bundles").symlink_to(ROOT / "bundles")
    meanings = {
        "DICOM_FOLDER": "DATASET",
        "INPUT": "DATASET",
        "EXPORT": "DATASET",
        "CORRECTED": "DATASET",
        "MODEL_OR_MASKS": "MODEL",
        "png|npy": "png",
        "a,b": "liver",
        "T1,T2": "CT",
    }
    for line in commands(page):
        words = [meanings.get(word, word) for word in shlex.split(re.sub(r"[][]", "", line), comments=True)]
        if SLOW.search(line):
            assert make_parser().parse_args(words[1:]).command == words[1]
            continue
        trains = bool({"train", "training"} & set(words))
        for folder in ("MODEL", "OUT", "SCORES"):
            shutil.rmtree(folder, ignore_errors=True)
        if not trains:
            shutil.copytree(model, "MODEL")
        if words[0] == "slicewise":
            slicewise(*words[1:], *["--steps", 2] * trains).succeeded()
        else:
            pairs = zip(words[5::2], words[6::2], strict=True)
            options = {name[2:]: DefaultParseValue(value) for name, value in pairs}
            monai.bundle.run(words[4], **options, **({"settings#steps": 2} if trains else {}))
        if "--output_dir" in words:
            assert any(Path(words[words.index("--output_dir") + 1]).iterdir())
        if "OUT" in words:
            assert [row["status"] for row in rows(Path("OUT"))].count("done") == 3
