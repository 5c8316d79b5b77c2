"""What DICOMweb servers do and Orthanc does not, from a small server on loopback."""

import fnmatch
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pydicom
import pytest
from stand_ins import replace_network
from support import rows, slicewise, write_study

from slicewise.inference.model import Model
from slicewise_data.core.errors import InputError
from slicewise_data.dicom import web
from slicewise_data.dicom.pacs import Pacs

LEVELS = {"studies": "StudyInstanceUID", "series": "SeriesInstanceUID", "instances": "SOPInstanceUID"}
LISTED = [*LEVELS.values(), "PatientID", "Modality", "StudyDate"]
MORE = '299 mock: "There are additional results that can be requested"'


def matches(key, value, wanted):
    low, is_range, high = wanted.partition("-")
    return low <= value <= (high or "9") if key == "StudyDate" and is_range else fnmatch.fnmatchcase(value, wanted)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        words, query = url.path.strip("/").split("/"), dict(parse_qsl(url.query))
        filters = {LEVELS[level]: uid for level, uid in zip(words[::2], words[1::2], strict=False)}
        filters |= {key: value for key, value in query.items() if key in server.searchable}
        found = [one for one in server.held if all(matches(k, one[k], v) for k, v in filters.items())]
        if server.is_down(words):
            self.reply(503)
        elif len(words) % 2:
            self.list(list({one[LEVELS[words[-1]]]: one for one in found}.values()), query)
        else:
            body = b"".join(b"\r\n--b\r\nContent-Type: application/dicom\r\n\r\n" + one["bytes"] for one in found)
            body = server.spoil(found[0]["PatientID"], body + b"\r\n--b--", len(found[-1]["bytes"]))
            self.reply(200, body, 'multipart/related; type="application/dicom"; boundary=b')

    def list(self, found, query):
        server = self.server
        start = int(query["offset"]) if server.pages else 0
        page = found[start:][: min(int(query["limit"]), server.cap)]
        tags = {f"{pydicom.tag.Tag(key):08X}": key for key in LISTED}
        body = [{tag: {"vr": "LO", "Value": [one[key]]} for tag, key in tags.items()} for one in page]
        self.reply(200, json.dumps(body).encode(), warning=server.warns and start + len(page) < len(found))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.store_reply:
            self.reply(*self.server.store_reply)
        else:
            self.server.hold(body.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--")[0])
            self.reply(200)

    def reply(self, status, body=b"", media_type="application/dicom+json", warning=False):
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        if warning:
            self.send_header("Warning", MORE)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    cap, pages, warns, searchable, store_reply = 1000, True, False, LISTED, None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.held = f"http://127.0.0.1:{self.server_port}", []
        self.is_down, self.spoil = lambda words: False, lambda patient, body, last: body

    def hold(self, content):
        dataset = pydicom.dcmread(io.BytesIO(content))
        self.held.append({key: str(dataset.get(key)) for key in LISTED} | {"bytes": content})

    def stored(self):
        return [pydicom.dcmread(io.BytesIO(one["bytes"])) for one in self.held if one["Modality"] != "CT"]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(web, "_SECONDS_OF_RETRIES", 0)
    monkeypatch.setattr(web, "_SECONDS_FOR_FIRST_ANSWER", 0)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    for seed in (1, 2):
        write_study(folder / str(seed), seed, (36, 36, 6))
    return sorted(folder.rglob("*.dcm"))


@pytest.fixture
def segment(model, server, studies, tmp_path, monkeypatch):
    replace_network(monkeypatch)
    for path in studies:
        server.hold(path.read_bytes())
    command = ["segment", model, server.url, "--output_dir", tmp_path, "--min_confidence", 0]
    return lambda *options: slicewise(*command, *options)


def results(folder):
    return {path: path.read_bytes() for path in folder.glob("[!.]*/*")}


@pytest.mark.parametrize("step", [0, 4, 5], ids=["all", "fetching", "listing instances"])
def test_an_outage_costs_no_result(segment, server, tmp_path, step):
    segment().succeeded()
    before, table = results(tmp_path), rows(tmp_path)
    server.is_down = lambda words: step in (0, len(words))
    assert segment().status == (0 if step == 4 else 1)
    assert [row | {"reason": ""} for row in rows(tmp_path)] == table
    assert all(("503" in row["reason"]) == (step == 5) for row in rows(tmp_path))
    assert segment("--precision", "float32").status == 1 and results(tmp_path) == before
    assert {row["status"] for row in rows(tmp_path)} == {"failed" if step else "done"}
    server.is_down = lambda words: False
    assert segment().succeeded().out.count("done before") == 2 and rows(tmp_path) == table


def test_a_cut_part_is_fetched_again_and_else_fails_only_its_series(segment, server, tmp_path):
    # Within the pixels, then within the header, then within the preamble.
    ends = {"P0001": iter([20]), "P0002": iter([20, 2700, None])}

    def spoil(patient, body, last):
        end = next(ends[patient], 0)
        return body[: len(body) - (last - 50 if end is None else end)]

    server.spoil = spoil
    segment().refused("1 done, 0 skipped, 1 failed", status=1)
    assert {row["patient_id"]: "cut short" in row["reason"] for row in rows(tmp_path)} == {
        "P0001": False,
        "P0002": True,
    }
    assert not list(tmp_path.glob(".*/download*"))


FAILURE = json.dumps({"00081198": {"vr": "SQ", "Value": [{"00081197": {"vr": "US", "Value": [0xA700]}}]}}).encode()
FAILURE_XML = (
    b'<NativeDicomModel><DicomAttribute tag="00081198" vr="SQ" keyword="FailedSOPSequence"><Item number="1">'
    b'<DicomAttribute tag="00081197" vr="US" keyword="FailureReason"><Value number="1">42752</Value></DicomAttribute>'
    b"</Item></DicomAttribute></NativeDicomModel>"
)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((202, FAILURE, "application/dicom+json; charset=utf-8"), "0xA700: it is out of resources"),
        ((409, FAILURE, "application/dicom+json"), "0xA700"),
        ((409, FAILURE_XML, "Application/DICOM+XML;charset=UTF-8"), "0xA700"),
        ((409, b"", "application/dicom+json"), "409"),
        ((409, b"<p>No</p>", "text/html"), "409"),
        ((202, b"", "text/plain"), "202"),
    ],
)
def test_a_rejected_store_fails_with_its_reason(server, studies, reply, reason):
    server.store_reply = reply
    with pytest.raises(InputError, match=reason):
        Pacs(server.url).store(studies[0])


def test_a_corrected_result_reaches_the_server_in_explicit_vr(segment, server, tmp_path, monkeypatch):
    def corrected(*arguments, real=Model.finish):
        mask = real(*arguments)
        mask.layers[0][:3, :3] = 1
        return type(mask)(mask.layers, mask.affine, mask.names)

    store = ("--store", "seg,rtstruct")
    server.store_reply = (409, FAILURE)
    segment(*store).refused("2 failed", status=1)
    server.store_reply = None
    assert segment(*store).succeeded().out.count("done before") == 2
    segment().succeeded()
    assert {(row["on_server"], row["reason"]) for row in rows(tmp_path)} == {("seg rtstruct", "")}
    monkeypatch.setattr("slicewise.batch.segmenting.__version__", "99")
    segment(*store).succeeded()
    assert len(server.stored()) == 4
    monkeypatch.setattr("slicewise.batch.segmenting.__version__", "100")
    monkeypatch.setattr(Model, "finish", corrected)
    segment(*store).succeeded()
    assert len({one.SOPInstanceUID for one in server.stored()}) == len(server.stored()) == 8
    assert not any(one.file_meta.TransferSyntaxUID.is_implicit_VR for one in server.stored())


def test_implicit_vr_is_never_sent(server, studies, tmp_path):
    dataset = pydicom.dcmread(studies[0])
    dataset.Modality, dataset.file_meta.TransferSyntaxUID = "OT", pydicom.uid.ImplicitVRLittleEndian
    dataset.save_as(tmp_path / "implicit.dcm")
    assert Pacs(server.url).store(tmp_path / "implicit.dcm")
    (stored,) = server.stored()
    assert stored.original_encoding == (False, True) and stored.PixelData == dataset.PixelData


def fill(server, patients):
    for number, patient in enumerate(patients):
        server.held.append(dict(zip(LISTED, [f"1.{patient}", f"2.{number}", "3", str(patient), "CT", ""], strict=True)))


@pytest.mark.parametrize(("pages", "warns"), [(True, True), (False, True), (False, False)])
def test_a_capped_search_is_completed(server, pages, warns):
    fill(server, range(100, 125))
    server.cap, server.pages, server.warns = 12, pages, warns
    assert len(Pacs(server.url).series()) == 25


def test_a_capped_search_goes_by_study_or_is_refused(server, model, tmp_path):
    fill(server, [1, 2, 3] * 3)
    server.cap, server.pages, server.searchable = 4, False, list(LEVELS.values())
    server.held.sort(key=lambda one: one["PatientID"])
    assert len(Pacs(server.url).series()) == 9
    server.cap, server.warns = 2, True
    slicewise("segment", model, server.url, "--output_dir", tmp_path).refused("only 2 series", "--study_uid", status=1)


def test_a_silent_cap_shows_in_the_dates_where_the_server_has_no_wildcards(server):
    fill(server, range(6))
    for number, one in enumerate(server.held):
        one["StudyDate"] = f"2024010{number + 1}"
    server.cap, server.pages, server.searchable = 4, False, ["StudyDate"]
    with pytest.raises(InputError, match="only 4 series"):
        Pacs(server.url).series()
