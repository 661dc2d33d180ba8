"""A safetensors file on loopback S3 with 20 ms added to each request: a restore beside plain parallel range requests.

moto copies a whole object for each range of it, so this has a server of its own, which sends with `sendfile`.
"""

import argparse
import http.client
import http.server
import json
import os
import re
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import parse_qs, urlsplit

import torch
from safetensors.torch import save_file

import treeckpt
from tests.benchmarks.measure import measured, spread, table
from tests.benchmarks.shapes import gpt2_adamw
from tests.launch import CONTEXT
from treeckpt.options import MiB

ROUNDS, LATENCY, KEY = 7, 0.02, "model/model.safetensors"


class OneObject(http.server.BaseHTTPRequestHandler):
    """The bucket `bench`, which holds only `KEY`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def begin(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        time.sleep(LATENCY)
        url, size = urlsplit(self.path), os.path.getsize(self.server.file)
        if "list-type" in url.query:
            is_inside = KEY.startswith(parse_qs(url.query).get("prefix", [""])[0])
            found = f"<Contents><Key>{KEY}</Key></Contents>" if is_inside else ""
            body = f"<ListBucketResult><IsTruncated>false</IsTruncated>{found}</ListBucketResult>".encode()
            self.begin(200, len(body))
            self.wfile.write(body)
        elif url.path != f"/bench/{KEY}":
            self.begin(404, 0)
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.begin(206, last + 1 - first, **{"ETag": '"1"', "Content-Range": f"bytes {first}-{last}/{size}"})
            with open(self.server.file, "rb") as file:
                self.connection.sendfile(file, first, last + 1 - first)

    do_HEAD = do_GET


def serve(pipe, file):
    http.server.ThreadingHTTPServer.request_queue_size = 128
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), OneObject)
    server.file = file
    pipe.send(server.server_port)
    server.serve_forever()


def plain_restore(port, range_bytes, threads, tree):
    """Read the header, and then receive ranges of one size straight into the tensors. Nothing is signed or checked."""
    own = threading.local()

    def get(start, parts):
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection("127.0.0.1", port)
        last = start + sum(map(len, parts)) - 1
        own.connection.request("GET", f"/bench/{KEY}", headers={"Range": f"bytes={start}-{last}"})
        reply = own.connection.getresponse()
        for part in parts:
            reply.readinto(part)
        return parts[0]

    length = int.from_bytes(get(0, [bytearray(8)]), "little")
    header = json.loads(get(8, [bytearray(length)]))
    ranges, position = {}, 0
    for name in sorted(tree, key=lambda name: header[name]["data_offsets"]):
        rest = tree[name].reshape(-1).view(torch.uint8).numpy().data
        while rest:
            part = rest[: range_bytes - position % range_bytes]
            ranges.setdefault(8 + length + position - position % range_bytes, []).append(part)
            position, rest = position + len(part), rest[len(part) :]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(get, ranges, ranges.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    tree = gpt2_adamw(parser.parse_args().scale)
    with tempfile.NamedTemporaryFile() as file:
        save_file(tree, file.name)
        ours, theirs = CONTEXT.Pipe()
        CONTEXT.Process(target=serve, args=(theirs, file.name), daemon=True).start()
        port = ours.recv()
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
        os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing")
        plain = {
            "Plain requests of 16 MiB, 8 at a time": partial(plain_restore, port, 16 * MiB, 8),
            "Plain requests of 8 MiB, 16 at a time": partial(plain_restore, port, 8 * MiB, 16),
        }
        sources = {"s3://": f"s3://bench/{KEY}", "http://": f"http://127.0.0.1:{port}/bench/{KEY}"}
        tools = plain | {
            f"treeckpt, {name}": partial(treeckpt.restore, source=url, inplace=True) for name, url in sources.items()
        }
        seconds = {name: [] for name in tools}
        target = {key: torch.empty_like(tensor) for key, tensor in tree.items()}
        for name in list(tools) * ROUNDS:
            for tensor in target.values():
                tensor.zero_()
            seconds[name].append(measured(tools[name], target)[0])
            assert all(torch.equal(target[key], tree[key]) for key in tree), name
    size = sum(tensor.nbytes for tensor in tree.values())
    best = min(statistics.median(seconds[name]) for name in plain)
    print(f"{size / 1e9:.2f} GB: median seconds (range), then the share of the faster plain requests' throughput.\n")
    rows = [[name, spread(times), f"{best / statistics.median(times):.0%}"] for name, times in seconds.items()]
    table(["", "Restore", "Share"], rows)


if __name__ == "__main__":
    main()
