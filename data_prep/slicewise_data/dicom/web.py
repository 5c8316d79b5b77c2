"""Talking to a DICOMweb server: logging in, trying again, and errors that quote nothing secret."""

import os
import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import requests
import tenacity
from dicomweb_client import DICOMwebClient
from requests.auth import HTTPBasicAuth

from slicewise_data.core.errors import InputError, UsageError

_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 300
# Long enough for a server to restart. One that has never answered, or has stayed down, is not waited for as long.
_SECONDS_OF_RETRIES, _SECONDS_FOR_FIRST_ANSWER = 120, 8
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_JSON = "application/dicom+json"
_STORE_REPLY_TYPES = (_JSON, "application/json", "application/dicom+xml", "application/xml")


class RefusedError(InputError):
    """A request that the server understood and will not serve, however often it is asked."""

    # 0 where the fault is in the reply, not its status.
    status = 0


class _Session(requests.Session):
    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        # A query may hold an asterisk as it is, and Orthanc takes only that for a wildcard.
        path, mark, query = str(request.url).partition("?")
        request.url = path + mark + query.replace("%2A", "*")
        return super().prepare_request(request)


class Connection:
    """Credentials come from the environment only: a command line ends up in histories and process lists."""

    def __init__(self, url: str, has_answered: bool = False) -> None:
        if "@" in urlsplit(url).netloc or urlsplit(url).query:
            raise UsageError(
                "keep credentials out of the URL: set SLICEWISE_DICOMWEB_USER and SLICEWISE_DICOMWEB_PASSWORD"
            )
        session = _Session()
        session.headers["Accept"] = _JSON
        token, user = (os.environ.get(f"SLICEWISE_DICOMWEB_{name}", "") for name in ("TOKEN", "USER"))
        if token.strip():
            session.headers["Authorization"] = f"Bearer {token.strip()}"
        elif user:
            session.auth = HTTPBasicAuth(user.encode(), os.environ.get("SLICEWISE_DICOMWEB_PASSWORD", "").encode())
        timeout = (_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER)
        try:
            self.client = DICOMwebClient(
                url.rstrip("/"), session, callback=self._on_reply, permissive_uid=True, timeout=timeout
            )
        except ValueError as error:
            raise UsageError(f"{url} is not a DICOMweb address") from error
        self.client.set_http_retry_params(retry=False, retriable_error_codes=())
        self._has_answered = has_answered
        # The `status` and the `warning` of this thread's last reply, which dicomweb-client does not pass on.
        self.last = threading.local()

    def retrying[T](self, action: str, call: Callable[..., T], **arguments: Any) -> T:
        """Make a call, again while its failure may pass. `action` says what it does, as in "fetch the series"."""
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing),
            wait=tenacity.wait_exponential(0.5, max=10),
            stop=tenacity.stop_before_delay(_SECONDS_OF_RETRIES if self._has_answered else _SECONDS_FOR_FIRST_ANSWER),
            reraise=True,
        )
        try:
            result = retry(call, **arguments)
        except (requests.RequestException, ValueError) as error:
            # The library's own message may quote headers or the server's reply.
            status = _status(error)
            cause = f"HTTP status {status}" if status else type(error).__name__
            hint = "; set SLICEWISE_DICOMWEB_USER and _PASSWORD, or _TOKEN" if status in (401, 403) else ""
            message = f"cannot {action}: {cause}{hint}"
            if _is_passing(error):
                self._has_answered = False
                raise InputError(message) from None
            refusal = RefusedError(message)
            refusal.status = status or 0
            raise refusal from None
        self._has_answered = True
        return result

    def _on_reply(self, reply: requests.Response, **_: Any) -> None:
        self.last.status, self.last.warning = reply.status_code, reply.headers.get("Warning", "")
        if reply.request.method == "POST":
            # dicomweb-client reads a store's reasons only under a bare media type, and never those of a 409.
            # Orthanc's 409 has no media type, and is in the one that was asked for.
            media_type = reply.headers.get("Content-Type", _JSON).partition(";")[0].strip().lower()
            reply.headers["Content-Type"] = media_type
            if reply.status_code == HTTPStatus.CONFLICT and media_type in _STORE_REPLY_TYPES:
                reply.status_code = HTTPStatus.ACCEPTED


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else response.status_code


def _is_passing(error: BaseException) -> bool:
    broken = requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError
    return not isinstance(error, requests.exceptions.SSLError) and (
        isinstance(error, broken) or _status(error) in _PASSING_STATUSES
    )
