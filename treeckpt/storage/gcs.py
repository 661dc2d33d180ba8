"""What TensorStore cannot do on Google Cloud Storage: list one level of a prefix, and tell the size of an object."""

from __future__ import annotations

import json
import os
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlsplit

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_CONNECT_SECONDS = 5.0


class GcsClient:
    """Asks the JSON API, with the credentials that google-auth finds. Without that package it asks anonymously."""

    def __init__(self, bucket: str) -> None:
        server = os.environ.get("TENSORSTORE_GCS_HTTP_URL", "https://storage.googleapis.com")
        objects = f"storage/v1/b/{quote(bucket, safe='')}/o"
        self.bucket, self.url, self.upload_url = bucket, f"{server}/{objects}", f"{server}/upload/{objects}"

    def list(self, prefix: str, seconds: float, *, deep: bool) -> list[str] | None:
        """The keys with a prefix. Unless `deep`, one name stands for each folder. Each page gets `seconds`.

        It gives `None` if the server cannot be asked like this, as for a private bucket without google-auth.
        """
        query = {"prefix": prefix, "fields": "items(name),prefixes,nextPageToken"}
        if not deep:
            query["delimiter"] = "/"
        keys: list[str] = []
        while (page := self._get(self.url, query, seconds)) is not None:
            keys += [item["name"] for item in page.get("items", [])] + page.get("prefixes", [])
            if "nextPageToken" not in page:
                return keys
            query["pageToken"] = page["nextPageToken"]
        return None

    def size(self, key: str, seconds: float) -> int | None:
        """The bytes in an object, or `None` if the server cannot be asked like this."""
        found = self._get(f"{self.url}/{quote(key, safe='')}", {"alt": "json", "fields": "size"}, seconds)
        return None if found is None else int(found["size"])

    def _get(self, url: str, query: dict[str, str], seconds: float) -> Any:
        import urllib3

        try:
            limits = urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds)
            reply = self._http.request("GET", url, fields=query, headers=self.authorization(), timeout=limits)
        except urllib3.exceptions.ReadTimeoutError:
            raise TimeoutError(f"there was no answer in {seconds:g} s") from None
        except urllib3.exceptions.HTTPError:
            return None
        return json.loads(reply.data) if reply.status == 200 else None

    def authorization(self) -> dict[str, str]:
        """The headers that carry the credentials, if there are any."""
        headers: dict[str, str] = {}
        if self._credentials is not None:
            from google.auth.exceptions import GoogleAuthError
            from google.auth.transport.urllib3 import Request

            try:
                self._credentials.before_request(Request(self._http), "GET", self.url, headers)
            except GoogleAuthError:
                return {}
        return headers

    @cached_property
    def _http(self) -> Any:
        """The HTTP client. It is imported here, since it would add to the start of every command."""
        from urllib.request import getproxies, proxy_bypass

        import urllib3

        from treeckpt.storage.requests import PASSING_STATUSES

        retries = urllib3.Retry(4, connect=0, read=False, backoff_factor=0.1, status_forcelist=PASSING_STATUSES)
        url = urlsplit(self.url)
        proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)
        return urllib3.ProxyManager(proxy, retries=retries) if proxy else urllib3.PoolManager(retries=retries)

    @cached_property
    def _credentials(self) -> Any:
        try:
            import google.auth
            from google.auth.transport.urllib3 import Request
        except ImportError:
            return None
        try:
            return google.auth.default([_SCOPE], Request(self._http))[0]
        except google.auth.exceptions.GoogleAuthError:
            return None
