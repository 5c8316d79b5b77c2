"""Sending results by C-STORE, each instance once."""

import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path

import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, Association
from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS, code_to_category

from slicewise.batch.ledger import Entry, Row
from slicewise.batch.rows import with_reasons
from slicewise.batch.segmenting import DICOM_FORMATS, FORMATS, Segmenting
from slicewise.batch.task import Work
from slicewise.node.network import Destination, ae_title
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import digest

_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 300
# A batch does not wait for a destination that is down with each of its scans.
_SECONDS_TAKEN_AS_DOWN = 60
_OUT_OF_RESOURCES = range(0xA700, 0xA800)


class UnavailableError(InputError):
    """The destination takes nothing now, and may later."""


class Courier:
    """Sends to one destination. An empty file under `output` is the receipt for each instance that it has taken."""

    def __init__(
        self, destination: str, title: str, tls: ssl.SSLContext | None, output: Path, formats: Sequence[str]
    ) -> None:
        self.destination, self._title, self._tls = Destination.parse(destination), ae_title(title), tls
        self._receipts = output / ".slicewise-sent" / digest(str(self.destination))
        self._kinds = [kind for kind in DICOM_FORMATS if kind in formats]
        if not self._kinds:
            raise UsageError(f"--send needs one of {', '.join(DICOM_FORMATS)} among --formats")

    def files_of(self, entry: Entry) -> dict[str, Path]:
        """By format: what there is to send of an entry's result. One that may be out of date is not sent."""
        record = entry.record
        names = {kind: f"{record.key}/{FORMATS[kind]}" for kind in self._kinds}
        is_current = (record.last_row or record.row or {}).get("output")
        return {kind: entry.output / name for kind, name in names.items() if is_current and name in record.files}

    def deliver(self, entry: Entry) -> list[str]:
        """Send what the destination lacks of a result, note the outcome in its row, and return the formats sent."""
        files = self.files_of(entry)
        try:
            if not entry.is_intact:
                raise InputError("its files have been changed or removed")
            sent = self._send(files)
        except InputError as error:
            self.note(entry, str(error))
            raise
        self.note(entry, "")
        return sent

    def note(self, entry: Entry, obstacle: str) -> None:
        """Store in an entry's row what the destination has, and why it lacks the rest."""
        record = entry.record
        held = [kind for kind, path in self.files_of(entry).items() if entry.is_intact and self._has(_identity(path))]
        columns: Row = {"sent": " ".join(held), "sent_to": str(self.destination) if held else "", "not_sent": obstacle}
        record.row = (record.row or {}) | columns
        record.last_row = record.last_row and record.last_row | columns
        entry.save()

    def _receipt(self, identity: pydicom.Dataset) -> Path:
        return self._receipts / digest(identity.SOPInstanceUID, identity.StudyInstanceUID, identity.get("PatientID"))

    def _has(self, identity: pydicom.Dataset) -> bool:
        return self._receipt(identity).exists()

    def _send(self, files: dict[str, Path]) -> list[str]:
        """A planning system may take RTSTRUCT alone. That is a failure only if it takes none of the formats."""
        identities = {kind: _identity(path) for kind, path in files.items()}
        unsent = {kind: identity for kind, identity in identities.items() if not self._has(identity)}
        if not unsent:
            return []
        sent, refusals = [], []
        with self._associated([identity.SOPClassUID for identity in unsent.values()]) as association:
            taken = {context.abstract_syntax for context in association.accepted_contexts}
            for kind, identity in unsent.items():
                if identity.SOPClassUID in taken:
                    if refusal := self._store(association, files[kind], self._receipt(identity)):
                        refusals.append(refusal)
                    else:
                        sent.append(kind)
        if refusals:
            raise InputError("; ".join(refusals))
        if not sent and len(unsent) == len(files):
            raise InputError(f"{self.destination} takes no {' or '.join(kind.upper() for kind in unsent)}")
        return sent

    def _store(self, association: Association, path: Path, receipt: Path) -> str:
        """Send one file, and return the destination's refusal, if any."""
        # Made beforehand and then renamed, so that a full disk cannot cost the receipt.
        pending = receipt.with_suffix(".pending")
        pending.parent.mkdir(parents=True, exist_ok=True)
        pending.touch()
        status = association.send_c_store(path).get("Status") if association.is_established else None
        if status is not None and code_to_category(status) in ("Success", "Warning"):
            pending.replace(receipt)
            return ""
        pending.unlink()
        if status is None:
            raise UnavailableError(f"{self.destination} broke off without an answer")
        meaning = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", "unknown"))[1]
        refusal = f"{self.destination} rejected {path.name} with status 0x{status:04X} ({meaning})"
        if status in _OUT_OF_RESOURCES:
            raise UnavailableError(refusal)
        return refusal

    @contextmanager
    def _associated(self, classes: list[str]) -> Iterator[Association]:
        entity, (title, host, port) = AE(self._title), astuple(self.destination)
        entity.connection_timeout = _SECONDS_TO_CONNECT
        entity.dimse_timeout = entity.network_timeout = _SECONDS_TO_ANSWER
        for sop_class in classes:
            # One context for each, so that a file goes as it is wherever that is allowed.
            for syntax in (ExplicitVRLittleEndian, ImplicitVRLittleEndian):
                entity.add_requested_context(sop_class, syntax)
        try:
            association = entity.associate(
                host, port, ae_title=title, tls_args=(self._tls, host) if self._tls else None
            )
        except (OSError, UnicodeError) as error:
            raise UnavailableError(f"cannot find the host of {self.destination}") from error
        try:
            if association.is_rejected:
                raise UnavailableError(f"{self.destination} turned {self._title} away; check the AE titles")
            if not association.is_established and not association.rejected_contexts:
                hint = ", or TLS with it failed" if self._tls else ""
                raise UnavailableError(f"{self.destination} cannot be reached{hint}")
            yield association
        finally:
            association.release()


@dataclass
class SegmentingAndSending(Segmenting):
    """The task behind `slicewise segment --send`."""

    courier: Courier = field(kw_only=True)
    _outage: tuple[float, str] = field(default=(0.0, ""), init=False)

    def hand_over(self, work: Work) -> None:
        """Send the result. If that fails so does its row, and the same command sends it without redoing it."""
        record = work.entry.record
        if not self.courier.files_of(work.entry):
            return
        until, cause = self._outage
        if time.monotonic() < until:
            self.courier.note(work.entry, cause)
        else:
            try:
                self.courier.deliver(work.entry)
                cause = ""
            except InputError as error:
                cause = str(error)
                if isinstance(error, UnavailableError):
                    self._outage = time.monotonic() + _SECONDS_TAKEN_AS_DOWN, cause
        work.row = record.last_row or record.row or {}
        if cause:
            self.end(work, with_reasons(work.row, f"it was not sent: {cause}") | {"status": "failed"})


def _identity(path: Path) -> pydicom.Dataset:
    wanted = ["SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "PatientID"]
    return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=wanted)
