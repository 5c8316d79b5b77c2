"""`slicewise listen` and `segment --send`, against DCMTK and Orthanc."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import requests
from dicom.builders import validator_errors
from nodes import Destination, Node, answers, dcmtk, store
from pynetdicom import AE, evt
from servers import Orthanc, free_port, running, wait_until
from support import rows, slicewise, tool, voxels, write_study

import slicewise as api
from slicewise.batch.segmenting import Segmenting
from slicewise.cli.parser import make_parser
from slicewise.node import receiver, spool, worker
from slicewise_data.datasets import phantom

SMALL = (36, 36, 14)
ANY = ("--min_confidence", 0)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "out")


@pytest.fixture
def planning(tmp_path):
    return Destination(tmp_path / "planning")


@pytest.fixture
def scan(tmp_path):
    """Writes a small CT, and returns its UID and its files."""

    def write(seed, **tags):
        uid = write_study(tmp_path / f"ct/{seed}", seed, SMALL, **tags)
        return uid, sorted((tmp_path / f"ct/{seed}").iterdir())

    return write


def slices_of(rtstruct):
    study = rtstruct.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    return len(study.RTReferencedSeriesSequence[0].ContourImageSequence)


def test_a_ct_sent_in_two_parts_with_a_kill_between_comes_back_as_one_rtstruct(model, export, node, planning, tmp_path):
    files = sorted((export / "study_30").iterdir())
    uid = pydicom.dcmread(files[0]).SeriesInstanceUID
    command = [sys.executable, "-m", "slicewise", "listen", model, "--output_dir", node.output, "--port", node.port]
    command += ["--send", planning.address, "--formats", "nifti,rtstruct", "--keep_minutes", 0.001]
    with planning.up():
        with running(command, tmp_path / "log"):
            wait_until(lambda: answers(node.port))
            assert store(node.port, files[:15:-1])
        assert len(node.spooled()) == 20
        with running([*command, "--quiet_seconds", 2], tmp_path / "log") as process:
            wait_until(lambda: answers(node.port))
            assert store(node.port, files[:16])
            node.row(uid, status="done", sent="rtstruct", sent_to=planning.address)
            wait_until(lambda: not node.spooled())
            process.terminate()
            assert process.wait() == 0
    (rtstruct,) = planning.received()
    assert slices_of(rtstruct) == 36 and validator_errors(rtstruct.filename) == []
    mask = api.load(model).segment(export / "study_30")
    assert np.array_equal(voxels(node.output / uid / "mask.nii.gz"), mask.voxels)
    options = ["--input", rtstruct.filename, "--fixed", node.output / uid / "mask.nii.gz", "--prefix-format", "nii.gz"]
    subprocess.run([tool("plastimatch"), "convert", *options, "--output-prefix", tmp_path / "masks"], check=True)
    for name in phantom.LABELS.values():
        assert np.array_equal(voxels(tmp_path / f"masks/{name}.nii.gz") > 0, mask[name])


def test_late_slices_supersede_a_result_and_a_known_shortfall_gives_none(model, node, planning, scan):
    (late, late_files), (short, short_files) = scan(1), scan(2, ImagesInAcquisition=14)
    with planning.up(), node.up(model, *ANY, "--send", planning.address, "--formats", "rtstruct"):
        assert store(node.port, [*late_files[:9], *short_files[:7]])
        node.row(late, sent="rtstruct")
        assert not node.row(short, status="failed", reason="only 7 of its 14 images")["output"]
        assert store(node.port, [*late_files, *short_files[7:]])
        node.row(short, status="done", sent="rtstruct")
    assert sorted(map(slices_of, planning.received())) == [9, 14, 14]
    assert slices_of(pydicom.dcmread(node.output / late / "rtstruct.dcm")) == 14
    assert [slices_of(pydicom.dcmread(path)) for path in node.output.glob("earlier/*/*.dcm")] == [9]
    assert len(rows(node.output)) == 2


def test_slices_that_come_while_the_network_runs_leave_no_partial_mask(model, node, planning, scan, monkeypatch):
    uid, files = scan(1)
    infer, rest = Segmenting.infer, [files[9:]]

    def infer_as_the_rest_comes(*arguments):
        if rest:
            store(node.port, rest.pop())
        return infer(*arguments)

    monkeypatch.setattr(Segmenting, "infer", infer_as_the_rest_comes)
    with planning.up(), node.up(model, *ANY, "--send", planning.address, "--formats", "rtstruct"):
        assert store(node.port, files[:9])
        node.row(uid, sent="rtstruct")
    assert list(map(slices_of, planning.received())) == [14] and not (node.output / "earlier").exists()


def test_slices_that_come_after_the_rest_were_deleted_are_not_taken_for_a_series(model, node, scan):
    uid, files = scan(1)
    with node.up(model, *ANY, "--keep_minutes", 0.001):
        assert store(node.port, files[:9])
        volume = node.row(uid, status="done")["liver_volume_ml"]
        wait_until(lambda: not node.spooled())
        assert store(node.port, files[2:5])
        wait_until(lambda: not node.spooled())
        assert node.row(uid, status="done")["liver_volume_ml"] == volume
        assert store(node.port, files[9:10])
        node.row(uid, status="failed", reason="send the whole series again")
        assert voxels(node.output / uid / "mask.nii.gz").shape[2] == 9
        assert store(node.port, files)
        node.row(uid, status="done")
    assert voxels(node.output / uid / "mask.nii.gz").shape == SMALL


def test_results_wait_for_a_destination_that_is_down_and_are_sent_once(model, node, planning, scan):
    uid, files = scan(1)
    options = [model, *ANY, "--send", planning.address, "--formats", "rtstruct,sr", "--keep_minutes", 0.001]
    with node.up(*options):
        assert store(node.port, files)
        node.row(uid, status="done", not_sent="cannot be reached")
        wait_until(lambda: not node.spooled())
    with node.up(*options), planning.up():
        assert not node.row(uid, sent="seg rtstruct sr")["not_sent"]
        assert store(node.port, files)
        wait_until(lambda: not node.spooled())
    assert sorted(one.Modality for one in planning.received()) == ["RTSTRUCT", "SEG", "SR"]


def test_a_full_spool_or_disk_refuses_images_and_loses_none(model, node, scan, monkeypatch):
    (first, first_files), (second, second_files) = scan(1), scan(2)
    limit = sum(path.stat().st_size for path in first_files) * 1.2

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with node.up(model, *ANY, "--spool_gb", limit / 1e9, "--quiet_seconds", 600):
        assert store(node.port, first_files) and not store(node.port, second_files)
        assert limit * 0.9 < sum(path.stat().st_size for path in node.spooled()) <= limit
    with node.up(model, *ANY, "--spool_gb", limit / 1e9):
        node.row(first, status="done")
        node.row(second, status="failed", reason="there was no room")
        with monkeypatch.context() as disk:
            disk.setattr(spool, "atomic_path", full)
            assert not store(node.port, second_files)
        failures = []
        with monkeypatch.context() as disk:
            disk.setattr("slicewise.batch.ledger.Entry.new_stage", lambda _: failures.append(1) or full())
            # The finished study's images give way.
            assert store(node.port, second_files)
            wait_until(lambda: failures)
        node.row(second, status="done")
    assert len(node.spooled()) == 14


def test_a_study_that_the_node_keeps_dying_on_fails_alone(model, node, scan):
    (fatal, fatal_files), (sound, sound_files) = scan(1), scan(2)
    with node.up(model, "--quiet_seconds", 600):
        assert store(node.port, fatal_files)
    for number in range(3):
        # What each death leaves behind.
        node.spooled()[0].with_name(f".attempt-{number}").touch()
    with node.up(model, *ANY):
        assert store(node.port, sound_files)
        node.row(fatal, status="failed", reason="kept dying")
        node.row(sound, status="done")


def test_a_broken_transfer_or_a_gap_is_waited_for_until_the_series_is_whole(model, node, scan, monkeypatch):
    monkeypatch.setattr(worker, "_PATIENCE", 1e6)
    (broken, broken_files), (gap, gap_files), (cropped, cropped_files) = scan(1), scan(2), scan(3)
    with node.up(model, *ANY):
        assert store(node.port, broken_files[:9], "--abort") and store(node.port, gap_files[::2])
        # Series are taken in turn, so this one's result shows that the others have been looked at.
        assert store(node.port, cropped_files[:9])
        node.row(cropped, status="done")
        assert len(rows(node.output)) == 1
        assert store(node.port, broken_files[9:]) and store(node.port, gap_files[:0:-2])
        for uid in (broken, gap):
            node.row(uid, status="done")
    assert not (node.output / "earlier").exists()


def test_a_transfer_that_stays_broken_off_gives_no_result_until_it_is_sent_again(model, node, scan):
    (one, one_files), (other, other_files) = scan(1), scan(2)
    mixed = [path for pair in zip(one_files, other_files, strict=True) for path in pair]
    with node.up(model, *ANY, "--formats", "nifti"):
        assert store(node.port, mixed[:18], "--abort")
        for uid in (one, other):
            assert not node.row(uid, status="failed", reason="broken off")["output"]
        assert store(node.port, mixed)
        for uid in (one, other):
            node.row(uid, status="done")
    assert voxels(node.output / one / "mask.nii.gz").shape == SMALL


def test_a_sender_that_never_releases_is_asked_to(model, node, scan, monkeypatch):
    monkeypatch.setattr(receiver, "_SECONDS_OF_SILENCE", 2)
    (uid, files), entity = scan(1), AE()
    entity.add_requested_context(pydicom.uid.CTImageStorage, pydicom.uid.ExplicitVRLittleEndian)
    with node.up(model, *ANY, "--formats", "nifti"):
        association = entity.associate("127.0.0.1", node.port)
        assert [association.send_c_store(path).Status for path in files] == [0] * len(files)
        node.row(uid, status="done")
    assert not association.is_aborted


def test_an_incomplete_series_is_taken_on_request(model, node, scan):
    uid, files = scan(1, ImagesInAcquisition=128)
    with node.up(model, *ANY, "--take_incomplete"):
        assert store(node.port, files)
        node.row(uid, status="done")


def test_compressed_series_go_to_the_models_that_they_suit(model, node, scan, tmp_path):
    other = shutil.copytree(model, tmp_path / "for_mr")
    plan = other / "configs/plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"modality": "MR"}))
    uid, files = scan(1, PatientID="../../x")
    expected = api.load(model, min_confidence=0).segment(files[0].parent).voxels
    kinds = [
        ("dcmcjpeg", "+e1", "-xs"),
        ("dcmcjpls", "+el", "-xt"),
        ("dcmcrle", "-q", "-xr"),
        ("dcmconv", "+td", "-xd"),
    ]
    kinds += [("dcmconv", "+tb", "-xb"), ("dcmconv", "+ti", "-xi")]
    with node.up(model, other, *ANY):
        assert store(node.port, files[6:])
        for path, (program, option, proposal) in zip(files, kinds, strict=False):
            subprocess.run([dcmtk(program), option, path, path], check=True)
            assert store(node.port, [path], proposal)
        mask = node.output / model.name / uid / "mask.nii.gz"
        wait_until(lambda: mask.exists() and voxels(mask).shape == SMALL)
        node.row(uid, "for_mr", status="skipped", reason="it is CT")
    assert np.array_equal(voxels(mask), expected)
    assert len({pydicom.dcmread(path).file_meta.TransferSyntaxUID for path in node.spooled()}) == 7


def test_orthanc_sends_a_study_and_gets_its_results(model, node, scan, tmp_path):
    uid, files = scan(1)
    port = free_port()
    with Orthanc(tmp_path / "orthanc") as server:
        settings = server.folder / "orthanc.json"
        dicom = {"DicomServerEnabled": True, "DicomPort": port}
        dicom["DicomModalities"] = {"node": ["SLICEWISE", "127.0.0.1", node.port]}
        settings.write_text(json.dumps(json.loads(settings.read_text()) | dicom))
        server.start().upload(files[0].parent)
        options = ["--allow", "ORTHANC,ECHOSCU", "--send", f"ORTHANC@127.0.0.1:{port}", "--formats", "rtstruct,sr"]
        with node.up(model, *ANY, *options):
            assert not answers(node.port, "-aet", "STRANGER") and not store(node.port, files)
            route = f"{server.root}/modalities/node/store"
            requests.post(route, json=server.get("studies"), auth=server.credentials).raise_for_status()
            node.row(uid, sent="seg rtstruct sr")
        assert server.modalities_by_patient() == {"P0001": ["CT", "RTSTRUCT", "SEG", "SR"]}


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1, with its key."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    subprocess.run([*command, "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True)
    return cert, key


def test_tls_in_both_directions(model, node, planning, scan, tmp_path):
    uid, files = scan(1)
    (ours, our_key), (theirs, their_key) = certificate(tmp_path, "node"), certificate(tmp_path, "clinic")
    tls = ["--tls_cert", ours, "--tls_key", our_key, "--send", planning.address, "--send_tls", "--formats", "rtstruct"]
    clinic, ourselves = ["+tls", their_key, theirs, "+cf", ours], ["+tls", our_key, ours, "+cf", theirs]
    with planning.up(*clinic, echo=ourselves):
        with node.up(model, *ANY, *tls, "--tls_ca", theirs, echo=clinic):
            assert not answers(node.port) and not answers(node.port, "+tla", "+cf", ours)
            # A caller that says nothing holds up no other.
            with socket.create_connection(("127.0.0.1", node.port)):
                assert store(node.port, files, *clinic)
            node.row(uid, sent="rtstruct")
        unknown = slicewise("segment", model, files[0].parent, "--output_dir", tmp_path / "b", *ANY, *tls)
        assert unknown.status == 1 and "TLS" in unknown.out
    assert len(planning.received()) == 1


def test_segment_sends_each_result_once_and_again_only_what_failed(model, planning, scan, tmp_path):
    scan(1), scan(2)
    command = ["segment", model, tmp_path / "ct", "--output_dir", tmp_path / "out", *ANY, "--send", planning.address]
    slicewise(*command).refused("2 failed", status=1)
    assert all("cannot be reached" in row["reason"] and row["output"] for row in rows(tmp_path / "out"))
    with planning.up():
        for _ in range(2):
            assert slicewise(*command).succeeded().out.count("done before") == 2
    assert sorted(one.Modality for one in planning.received()) == ["RTSTRUCT", "RTSTRUCT", "SEG", "SEG"]
    assert {(row["status"], row["sent"], row["not_sent"]) for row in rows(tmp_path / "out")} == {
        ("done", "seg rtstruct", "")
    }


def test_a_destination_that_takes_only_rtstruct_and_rejects_it_once(model, scan, tmp_path):
    statuses, entity = [0xC000, 0xB000], AE()
    entity.add_supported_context(pydicom.uid.RTStructureSetStorage, pydicom.uid.ExplicitVRLittleEndian)
    server = entity.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_STORE, lambda _: statuses.pop(0))])
    command = ["segment", model, scan(1)[1][0].parent, "--output_dir", tmp_path / "out", *ANY]
    command += ["--send", f"TPS@127.0.0.1:{server.server_address[1]}"]
    try:
        assert "takes no SEG" in slicewise(*command, "--formats", "seg").out
        assert "rejected rtstruct.dcm with status 0xC000" in slicewise(*command).out
        for _ in range(2):
            slicewise(*command).succeeded()
    finally:
        entity.shutdown()
    assert not statuses and rows(tmp_path / "out")[0]["sent"] == "rtstruct"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "0.0.0.0"], "--allow"),
        (["--port", 70000], "port"),
        (["--send", "127.0.0.1:104"], "AET@HOST:PORT"),
        (["--send", "A@127.0.0.1:104", "--formats", "nifti"], "--formats"),
        (["--aet", "A_TITLE_THAT_IS_TOO_LONG"], "16"),
        (["--tls_cert", __file__], "PEM"),
        (["--tls_ca", __file__], "--tls_cert"),
    ],
)
def test_a_wrong_call_is_refused_in_one_line(model, node, options, words):
    slicewise("listen", model, "--output_dir", node.output, *options).refused(words)
    assert not node.output.exists()


def test_a_port_or_folder_in_use_is_refused(model, node, tmp_path):
    with node.up(model):
        slicewise("listen", model, "--output_dir", tmp_path / "b", "--port", node.port).refused("in use")
        slicewise("listen", model, "--output_dir", node.output, "--port", free_port()).refused("another slicewise run")


def test_the_documented_service_has_valid_options():
    page = (Path(__file__).parents[2] / "docs/dicom-node.md").read_text()
    (line,) = (line for line in page.splitlines() if line.startswith("ExecStart="))
    assert make_parser().parse_args(line.split()[1:]).allow
