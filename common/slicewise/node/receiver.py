"""The side that scanners and archives talk to: C-ECHO, and C-STORE into the spool."""

import ipaddress
import logging
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pydicom import Dataset, uid
from pydicom.pixels import get_decoder
from pynetdicom import AE, AllStoragePresentationContexts, Association, VerificationPresentationContexts, evt
from pynetdicom.pdu_primitives import A_RELEASE

from slicewise.node.network import checked_port
from slicewise.node.spool import NoRoomError, Place, Spool
from slicewise.system.console import printable
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.dicom.attributes import item

_log = logging.getLogger(__name__)
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_MOST_ASSOCIATIONS = 16
_SECONDS_OF_SILENCE = 60
# pynetdicom spends more on each PDU than on its bytes, so one should hold a whole slice.
_LONGEST_PDU = 2**20
# The first that a sender offers is taken, so those that lose nothing come first.
_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian),
    *(uid.ExplicitVRBigEndian, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless),
    *(uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL),
    *(uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
)


@dataclass(frozen=True)
class Door:
    """Where the node listens, and for whom. With no `callers`, any AE title is taken, and only on loopback."""

    host: str
    port: int
    title: str
    callers: Sequence[str] = ()
    tls: ssl.SSLContext | None = None

    def address(self) -> tuple[str, int]:
        """The address to bind, once it is known to be allowed."""
        port = checked_port(self.port)
        try:
            found = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"--host {self.host!r} is no address") from error
        # IPv4 first, which is all that many scanners have.
        host = str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])
        if not ipaddress.ip_address(host).is_loopback and not self.callers:
            raise UsageError(f"on {self.host}, other machines can call; list the AE titles that may, with --allow")
        return host, port


@contextmanager
def receiving(door: Door, spool: Spool) -> Iterator[None]:
    """Within the block, other threads take images into the spool."""
    entity, handlers = AE(door.title), _Handlers(spool)
    entity.require_calling_aet = list(door.callers)
    entity.maximum_associations, entity.maximum_pdu_size = _MOST_ASSOCIATIONS, _LONGEST_PDU
    entity.network_timeout = _SECONDS_OF_SILENCE
    entity.supported_contexts = VerificationPresentationContexts
    syntaxes = [syntax for syntax in _SYNTAXES if get_decoder(syntax).is_available]
    # An archive sends a study with its reports and screenshots, and gives up if any is turned away.
    for context in AllStoragePresentationContexts:
        entity.add_supported_context(str(context.abstract_syntax), syntaxes)
    events: list = [
        (evt.EVT_CONN_OPEN, _on_connection),
        (evt.EVT_REJECTED, _on_rejection),
        (evt.EVT_C_STORE, handlers.on_store),
        (evt.EVT_ACSE_RECV, handlers.on_request),
    ]
    try:
        entity.start_server(door.address(), block=False, ssl_context=door.tls, evt_handlers=events)
    except OSError as error:
        raise UsageError(f"cannot listen on {door.host}:{door.port}: {error.strerror}") from error
    try:
        yield
    finally:
        entity.shutdown()


@dataclass
class _Transfer:
    """The series of one association. A sender that turns to the next has finished one, unless it mixes them."""

    spool: Spool
    last: str = ""
    is_mixed: bool = False
    places: dict[str, Place] = field(default_factory=dict)

    def note(self, place: Place) -> None:
        if place.series != self.last:
            self.is_mixed |= place.series in self.places
            if self.last and not self.is_mixed:
                self.spool.end_transfer(self.places[self.last])
        self.last, self.places[place.series] = place.series, place

    def end(self) -> None:
        for place in self.places.values():
            if self.is_mixed or place.series == self.last:
                self.spool.end_transfer(place)


class _Handlers:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._transfers: WeakKeyDictionary[Association, _Transfer] = WeakKeyDictionary()
        self._last_refusal: WeakKeyDictionary[Association, str] = WeakKeyDictionary()

    def on_store(self, event: evt.Event) -> int | Dataset:
        encoded = event.encoded_dataset()
        try:
            place = Place.of(encoded)
            self._spool.store(place, encoded)
        except (InputError, OSError) as error:
            return self._refusal(event.assoc, error)
        self._transfers.setdefault(event.assoc, _Transfer(self._spool)).note(place)
        return _SUCCESS

    def on_request(self, event: evt.Event) -> None:
        """A release is noted before it is answered, so the sender's success means that the node knows of it."""
        is_release = isinstance(event.primitive, A_RELEASE)  # type: ignore[attr-defined]
        if is_release and event.assoc in self._transfers:
            self._transfers[event.assoc].end()

    def _refusal(self, association: Association, error: InputError | OSError) -> Dataset:
        cause = str(error.strerror if isinstance(error, OSError) else error)
        if self._last_refusal.get(association) != cause:
            self._last_refusal[association] = cause
            _log.warning("refused an image from %s: %s", printable(association.requestor.ae_title), cause)
        status = _OUT_OF_RESOURCES if isinstance(error, NoRoomError | OSError) else _CANNOT_UNDERSTAND
        return item(Status=status, ErrorComment=cause[:64])


def _on_connection(event: evt.Event) -> None:
    # A sender that only keeps its association open answers a release, and one that has died does not.
    event.assoc.network_timeout_response = "A-RELEASE"
    connection = event.assoc.dul.socket.socket  # type: ignore[union-attr]
    assert connection is not None
    # pynetdicom would wait for ever for the rest of a message.
    connection.settimeout(_SECONDS_OF_SILENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)


def _on_rejection(event: evt.Event) -> None:
    caller, reason = event.assoc.requestor, getattr(event.assoc.acceptor.primitive, "reason_str", "")
    title = getattr(caller.primitive, "calling_ae_title", "")
    _log.warning("turned away %s at %s: %s", printable(title), caller.address, reason)
