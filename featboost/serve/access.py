"""Access control, by the Host header, the token and the request's origin."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from featboost.errors import FeatboostError, Option

_TOKEN_PATTERN = re.compile(r"[\w.~+/=-]{16,}", re.ASCII)
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+?)\.?)(?::\d+)?")


@dataclass(frozen=True)
class AccessPolicy:
    """`names` are the host names served. With a `token`, so is any numeric address."""

    names: frozenset[str] = frozenset({"localhost"})
    token: str | None = None

    @classmethod
    def from_host(
        cls, host: str, allowed_hosts: Iterable[str] = (), token: str | None = None
    ) -> Self:
        """Return the policy for `host`. A token is generated if other machines can connect."""
        if token is not None and not _TOKEN_PATTERN.fullmatch(token):
            raise FeatboostError(
                "FEATBOOST_TOKEN must be 16 or more letters, digits or -_.~+/= characters. "
                "Change it, or unset it to have one generated."
            )
        names = {"localhost", *map(_parse_host_name, allowed_hosts)}
        if not _is_loopback(host):
            names |= {host.lower(), socket.gethostname().lower()}
        # Another name for a loopback server means a proxy, which others can reach.
        if names != {"localhost"}:
            token = token or secrets.token_urlsafe(24)
        return cls(frozenset(names - {""}), token)

    def check_host(self, headers: Headers) -> None:
        """Prevent DNS rebinding, which can forge a host name but not a numeric address."""
        name = _parse_host_name(headers.get("host", ""))
        if not (name in self.names or _is_loopback(name) or (self.token and _parse_address(name))):
            raise HTTPException(
                400,
                f"The host name '{name}' is not allowed. Start the server with {Option('allow_host')} NAME.",
            )

    def check_caller(self, headers: Headers) -> None:
        """Reject cross-site requests, which browsers identify, and requests without the token."""
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        if site is None:
            is_cross_site = origin is not None and origin.partition("://")[2] != headers["host"]
        else:
            is_cross_site = site not in ("same-origin", "none")
        if is_cross_site:
            raise HTTPException(403, "Requests from another site's pages are rejected.")
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if self.token and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(credentials.encode(), self.token.encode())
        ):
            raise HTTPException(
                401,
                "This server needs its token. Open the complete link that `featboost serve` printed, "
                "or send the header 'Authorization: Bearer TOKEN'.",
                {"WWW-Authenticate": "Bearer"},
            )


def _parse_host_name(host: str) -> str:
    match = _HOST_PATTERN.fullmatch(host.lower())
    return (match[1] or match[2]) if match else ""


def _parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _parse_address(name)
    return address.is_loopback if address else name.lower() == "localhost"
