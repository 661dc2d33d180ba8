"""What botocore does for S3: it reads AWS's configuration, lists one level of a prefix, and signs URLs.

TensorStore does none of these. botocore is imported only once an s3:// path is used.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Hashable, Mapping
from typing import Any

_STANDARD_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
_LIST_TRIES = 5
_PASSING_CODES = ("RequestTimeout", "SlowDown", "TooManyRequests")


class S3Configuration:
    """How to reach one bucket. `settings` are the caller's own for TensorStore, and they take precedence."""

    def __init__(self, bucket: str, settings: Mapping[str, Any]) -> None:
        from botocore.exceptions import BotoCoreError

        self.bucket, self._settings = bucket, settings
        self.has_conditions = settings.get("use_conditional_write") is not False
        self._clients: dict[float, Any] = {}
        self._lock = threading.Lock()
        self.endpoint: str | None = None
        """The server, unless it is AWS's standard one."""
        self.spec: dict[str, Any] = {**settings, "driver": "s3", "bucket": bucket, "path": ""}
        try:
            session = self._new_session()
            self._add_endpoint(session)
            self._add_credentials(session)
        except BotoCoreError as error:
            raise ValueError(str(error)) from error

    def list(self, prefix: str, seconds: float, *, deep: bool) -> list[str] | None:
        """The keys with a prefix. Unless `deep`, one name stands for each folder. Each page gets `seconds`.

        It gives `None` if botocore cannot list here, as when only TensorStore's settings reach the server.
        """
        from botocore.exceptions import BotoCoreError, ClientError, ConnectTimeoutError, ReadTimeoutError

        if not self.suits_botocore:
            return None
        request = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        keys: list[str] = []
        try:
            while True:
                page = self.call("list_objects_v2", seconds, _LIST_TRIES, **request)
                keys += [item["Key"] for item in page.get("Contents", [])]
                keys += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
                if not page["IsTruncated"]:
                    return keys
                request["ContinuationToken"] = page["NextContinuationToken"]
        except (ConnectTimeoutError, ReadTimeoutError):
            raise TimeoutError(f"there was no answer in {seconds:g} s") from None
        except (BotoCoreError, ClientError, KeyError):
            return None

    def forget_credentials(self) -> None:
        with self._lock:
            self._clients = {}

    @property
    def suits_botocore(self) -> bool:
        """Whether botocore can reach the bucket. Some settings are for TensorStore only."""
        source = self._settings.get("aws_credentials", {})
        is_known = isinstance(source, dict) and source.get("type") not in ("imds", "ecs")
        return is_known and "host_header" not in self._settings

    def signed_url(self, key: str, seconds: float) -> str | None:
        """A URL at which anyone can read an object for the next hour, if botocore can make one."""
        from botocore.exceptions import BotoCoreError

        with contextlib.suppress(BotoCoreError):
            if self.suits_botocore:
                return str(self._client(seconds).generate_presigned_url("get_object", self._with_bucket({"Key": key})))
        return None

    def call(self, operation: str, seconds: float, tries: int, **arguments: Any) -> Any:
        """Send one of botocore's requests. Its own retries would also repeat a request that has used up its time."""
        from botocore.exceptions import ClientError, ConnectionClosedError, EndpointConnectionError

        send = functools.partial(getattr(self._client(seconds), operation), **self._with_bucket(arguments))
        # An upload follows a listing, which has shown that the endpoint is right.
        passing = (
            (ConnectionClosedError, EndpointConnectionError) if "UploadId" in arguments else (ConnectionClosedError,)
        )
        give_up = time.monotonic() + seconds
        for tried in range(tries - 1):
            try:
                with contextlib.suppress(*passing):
                    return send()
            except ClientError as error:
                if (
                    error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
                    and error.response["Error"].get("Code") not in _PASSING_CODES
                ):
                    raise
            if time.monotonic() + (pause := min(0.1 * 2**tried, 8)) > give_up:
                break
            time.sleep(pause)
        return send()

    def _with_bucket(self, arguments: dict[str, Any]) -> dict[str, Any]:
        payer = {"RequestPayer": "requester"} if self._settings.get("requester_pays") else {}
        return {"Bucket": self.bucket, **payer, **arguments}

    def _client(self, seconds: float) -> Any:
        with self._lock:
            if seconds not in self._clients:
                session = self._new_session()
                is_anonymous = self._settings.get("aws_credentials", {}).get("type") == "anonymous"
                self._clients[seconds] = self._new_client(
                    session,
                    signed=not is_anonymous and session.get_credentials() is not None,
                    connect_timeout=seconds,
                    read_timeout=seconds,
                    retries={"total_max_attempts": 1},
                    max_pool_connections=32,
                    request_checksum_calculation="when_required",  # Many other servers refuse AWS's newer checksums.
                )
            return self._clients[seconds]

    def _new_session(self) -> Any:
        from botocore.session import Session

        source = self._settings.get("aws_credentials")
        source = source if isinstance(source, dict) else {}
        session = Session(profile=source.get("profile") or None)
        for name in ("config_file", "credentials_file"):
            if source.get(name):
                session.set_config_variable(name, source[name])
        if os.environ.get("AWS_ACCESS_KEY_ID") and session.profile not in (None, *session.available_profiles):
            # A container often inherits AWS_PROFILE without the files. Keys in the environment are enough.
            session = Session({"profile": (None, None, None, None), "config_file": (None, None, os.devnull, None)})
        session.register_component("data_loader", _loader())
        return session

    def _new_client(self, session: Any, *, signed: bool, **limits: Any) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        region = self._settings.get("aws_region") or os.environ.get("AWS_REGION")
        region = region or session.get_config_variable("region") or "us-east-1"
        config = Config(signature_version="s3v4" if signed else UNSIGNED, **limits)
        return session.create_client("s3", region, endpoint_url=self._settings.get("endpoint") or None, config=config)

    def _add_endpoint(self, session: Any) -> None:
        from botocore.configprovider import ConfiguredEndpointProvider

        client = self._new_client(session, signed=False)  # This one makes no request, and looks for no credentials.
        endpoint = client.meta.endpoint_url
        configured = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
        is_chosen = endpoint in (configured, self._settings.get("endpoint"))
        if not is_chosen and client.meta.partition == "aws" and _STANDARD_ENDPOINT.fullmatch(endpoint):
            return  # TensorStore finds the bucket's region, which need not be the caller's.
        self.endpoint = endpoint.rstrip("/")
        # This address has the bucket in its host or in its path, as the addressing style says.
        address = client.generate_presigned_url("head_bucket", {"Bucket": self.bucket})
        self.spec |= {"bucket": "", "endpoint": address.rstrip("/"), "aws_region": client.meta.region_name}
        # TensorStore would first send a HEAD with an empty If-Match, which SeaweedFS answers as a conflict.
        self.spec.setdefault("use_conditional_write", True)

    def _add_credentials(self, session: Any) -> None:
        """TensorStore's default chain finds these too, but prints an error for each other place that it might look."""
        profile = session.profile or "default"
        if os.environ.get("AWS_ACCESS_KEY_ID"):
            self.spec.setdefault("aws_credentials", {"type": "environment"})
        elif "aws_access_key_id" in session.get_scoped_config():
            self.spec.setdefault("aws_credentials", {"type": "profile", "profile": profile})
        elif session.profile:
            self.spec.setdefault("aws_credentials", {"type": "default", "profile": profile})


def configuration_state() -> Hashable:
    """A value that changes when AWS's variables or files do."""
    return frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")), files_written()


def files_written() -> Hashable:
    """When the files that may hold keys were last written."""
    times = []
    for variable, name in (("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")):
        with contextlib.suppress(OSError):
            path = os.path.expanduser(os.environ.get(variable, f"~/.aws/{name}"))
            times.append((path, os.stat(path).st_mtime_ns))
    return tuple(times)


@functools.cache
def _loader() -> Any:
    """Sessions share this, so that the description of S3's API is parsed once."""
    from botocore.loaders import create_loader

    return create_loader()
