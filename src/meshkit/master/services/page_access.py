"""Who may see the status page and the metrics: holders of the secret, and browsers that one of them has given a link.

A link is printed, and may end up in a terminal's log, so it lasts only minutes. It leads the browser on to an address
that lasts a working day. A cookie would not do, since browsers send it to every port of a host.
"""

from __future__ import annotations

import hmac
import time

from aiohttp import BasicAuth, web

from meshkit.access import proofs

_LIFETIMES = {"link": 300, "visit": 12 * 3600}  # in seconds
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="meshkit", charset="UTF-8"'}


class PageAccess:
    """Makes links to the page, and checks each request."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def link_query(self) -> str:
        """Returns the query string of a fresh link."""
        return self._query("link") if self._secret else ""

    def check(self, request: web.Request) -> None:
        """Raises the response that takes the page's place, unless the request may see it."""
        if not self._secret or _equal(_password_in(request), self._secret):
            return
        if request.path == "/" and self._has_key(request, "visit"):
            return
        if request.path == "/" and self._has_key(request, "link"):
            raise web.HTTPSeeOther(self._query("visit"))
        raise web.HTTPUnauthorized(
            headers=_CHALLENGE, text="open the link that `meshkit status` prints, or give the token as the password"
        )

    def _query(self, kind: str) -> str:
        return f"?{kind}={self._key(kind, str(int(time.time()) + _LIFETIMES[kind]))}"

    def _key(self, kind: str, expiry: str) -> str:
        return f"{expiry}-{proofs.sign(self._secret, kind, expiry.encode())[:16].hex()}"

    def _has_key(self, request: web.Request, kind: str) -> bool:
        key = request.query.get(kind, "")
        expiry = key.partition("-")[0]
        return expiry.isascii() and _equal(key, self._key(kind, expiry)) and time.time() < int(expiry)


def _password_in(request: web.Request) -> str:
    """Returns the bearer token that Prometheus sends, or the password that a browser has asked for."""
    header = request.headers.get("Authorization", "")
    scheme, _, token = header.partition(" ")
    if scheme.lower() == "bearer":
        return token
    try:
        return str(BasicAuth.decode(header, "utf-8").password)
    except ValueError:
        return ""


def _equal(offered: str, right: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), right.encode())
