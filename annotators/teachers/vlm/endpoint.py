"""A server's address and credentials, and keeping the latter out of everything that is written."""

import base64
import os
from urllib.parse import quote

import httpx2

from data_cards.base.errors import PrefkitError

KEY_VARIABLE = "PREFKIT_API_KEY"
"""Not another program's variable, whose key would then go to any server that is named."""
_ROUTE = "/chat/completions"
_SHORTEST_SECRET = 8
"""A shorter key is a placeholder such as ``EMPTY`` or ``a``, and hiding it in replies would change their words."""


class Endpoint:
    """No message quotes the address, since any part of it may be a secret. ``host`` alone is shown."""

    def __init__(self, address: str) -> None:
        try:
            url = httpx2.URL(address.strip())
        except (httpx2.InvalidURL, UnicodeError):
            url = httpx2.URL()
        # With a raw slash in the password, the user's name would be taken for the host.
        stray = "@" in f"{url.raw_path.decode()}{url.fragment}"
        if url.scheme not in ("http", "https") or not url.host or stray or (url.port or 0) > 65535:
            raise PrefkitError(
                "--endpoint should be an address such as http://127.0.0.1:8080/v1, "
                "with any special characters of a password percent-encoded."
            )
        path = url.raw_path.decode().partition("?")[0].rstrip("/").removesuffix(_ROUTE)
        self.url = url.copy_with(userinfo=b"", path=path + _ROUTE, fragment=None)
        self.host = url.netloc.decode()
        self.is_local = url.host in ("localhost", "127.0.0.1", "::1")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not all("!" <= character <= "~" for character in key):
            raise PrefkitError(f"{KEY_VARIABLE} holds a space or another character that no key has. Set it again.")
        if key and url.userinfo:
            raise PrefkitError(f"Both {KEY_VARIABLE} and --endpoint hold credentials. Keep one of them.")
        basic = base64.b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
        self.headers = {"Authorization": f"Basic {basic}" if basic else f"Bearer {key}"} if basic or key else {}
        secrets = {key, basic, url.password or url.username, *url.params.values()}
        secrets |= {part for part in path.split("/") if len(part) >= 2 * _SHORTEST_SECRET}
        self._secrets = sorted({form for s in secrets if s for form in (s, quote(s, safe=""))}, key=len, reverse=True)

    def hidden(self, text: str, *, short_ones: bool = False) -> str:
        """``text`` without the credentials, which a server may have echoed."""
        for secret in self._secrets:
            if short_ones or len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text
