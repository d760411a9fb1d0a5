"""Access control: API keys, host names and origins.

Any web page can make a browser send a request to loopback. The browser then names the page in `Origin`. A
page that rebinds its own domain to 127.0.0.1 appears in `Host` instead.
"""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...custom_ops.errors import InputError
from .errors import ApiError

HEALTH_PATH = "/health"  # needs no key, since a load balancer has none
_PORT = re.compile(r":\d+$")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")
_KEY = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class AccessPolicy:
    address: str = "127.0.0.1"  # the listening address
    api_keys: Sequence[str] = ()
    hosts: Sequence[str] = ()  # allowed on loopback, in addition to the loopback names
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.api_keys and not _is_loopback(self.address):
            raise InputError(
                f"Other machines can reach {self.address}, so it needs an API key. Set QMOE_API_KEY."
            )
        if not all(map(_KEY.fullmatch, self.api_keys)):
            raise InputError("An API key is empty, or contains a space or a non-ASCII character. Change it.")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(f"{origin!r} is not an origin. Write it like http://localhost:3000.")

    def authorize_request(self, path: str, headers: Headers) -> str:
        """The request's API key, or "" if it needs none. Raises ApiError if the request is not allowed."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if _is_loopback(self.address) and not self._is_allowed_host(_get_host_name(host)):
            raise ApiError(403, f"The host name {host!r} is not allowed. Name it with --allow-host.")
        # Requests for a page's images and scripts have no `Origin`.
        is_cross_site = origin is None and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_cross_site or origin not in (None, f"http://{host}", *self.origins):
            raise ApiError(403, "Requests from this web page are not allowed. Name it with --allow-origin.")
        if not self.api_keys or path == HEALTH_PATH:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for candidate in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if any(hmac.compare_digest(candidate.encode(), key.encode()) for key in self.api_keys):
                return candidate
        raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    def _is_allowed_host(self, name: str) -> bool:
        return name == "localhost" or _is_loopback(name) or name in map(_get_host_name, self.hosts)


class AccessMiddleware:
    """Refuses a request before its body is read, or stores its key in `scope["auth"]`."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["auth"] = self._policy.authorize_request(scope["path"], Headers(scope=scope))
        except ApiError as error:
            await error.to_response(scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _get_host_name(host: str) -> str:
    return _PORT.sub("", host.lower()).strip("[]")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
