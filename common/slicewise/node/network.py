"""Who talks to whom: AE titles, addresses and TLS."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slicewise_data.core.errors import UsageError

_HIGHEST_PORT = 65535


def ae_title(text: str) -> str:
    """The title without its padding, if it is one that DICOM allows."""
    title = text.strip()
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise UsageError(f"an AE title has 1 to 16 ASCII characters and no backslash, unlike {text!r}")
    return title


def checked_port(port: int) -> int:
    """The port, if there is such a one."""
    if not 0 < port <= _HIGHEST_PORT:
        raise UsageError(f"a port runs from 1 to {_HIGHEST_PORT}, unlike {port}")
    return port


@dataclass(frozen=True)
class Destination:
    """A DICOM node that results are sent to."""

    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Destination:
        """From `AET@HOST:PORT`. An IPv6 address goes in square brackets."""
        parts = re.fullmatch(r"(.+)@([\w.-]+|\[[\w:.%]+\]):(\d{1,9})", text, re.ASCII)
        if not parts:
            raise UsageError(f"--send takes AET@HOST:PORT, as in PLANNING@10.0.0.5:104, not {text!r}")
        return cls(ae_title(parts[1]), parts[2].strip("[]").lower(), checked_port(int(parts[3])))

    def __str__(self) -> str:
        return f"{self.title}@{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


class _ServerContext(ssl.SSLContext):
    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        # pynetdicom would shake hands in the thread that accepts, where one silent caller holds up all others.
        options["do_handshake_on_connect"] = False
        return super().wrap_socket(*arguments, **options)


@dataclass(frozen=True)
class Certificates:
    """PEM files: our own certificate and its key, and the authority that signed those of the other side."""

    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None

    def for_listening(self) -> ssl.SSLContext | None:
        """TLS if there is a certificate. With an authority too, callers must show one that it signed."""
        if not self.certificate:
            return None
        context = _ServerContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED if self.authority else ssl.CERT_NONE
        return self._loaded(context)

    def for_sending(self) -> ssl.SSLContext:
        """TLS that checks the destination's name, against the authority or else against the system's."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.authority:
            context.load_default_certs()
        return self._loaded(context)

    def _loaded(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        if self.key and not self.certificate:
            raise UsageError("--tls_key goes with --tls_cert")
        option = "--tls_ca"
        try:
            if self.authority:
                context.load_verify_locations(self.authority)
            option = "--tls_cert or --tls_key"
            if self.certificate:
                # Without a password, OpenSSL would wait for one at a terminal that a service does not have.
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            cause = "give PEM files that match, with no password" if isinstance(error, ssl.SSLError) else error.strerror
            raise UsageError(f"cannot use {option}: {cause}") from error
        return context
