"""Loopback S3 with 20 ms added to each request: treeckpt beside the same bytes as parallel plain requests."""

import argparse
import multiprocessing
import os
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import boto3
import torch

import treeckpt
from tests.benchmarks.measure import measured, spread, table
from tests.benchmarks.peers import Raw
from tests.benchmarks.shapes import gpt2_adamw
from tests.launch import CONTEXT
from tests.store.s3_server import S3Server

ROUNDS = 5


def add_latency(request, serve):
    time.sleep(0.02)


def serve(pipe, delay):
    server = S3Server()
    server.fault = delay
    pipe.send(server.endpoint)
    multiprocessing.parent_process().join()  # Until the benchmark ends.


def start_bucket(delay):
    """Serve `s3://bench` from another process, and point this one and its children at it."""
    ours, theirs = CONTEXT.Pipe()
    CONTEXT.Process(target=serve, args=(theirs, delay), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ |= {
        "AWS_ENDPOINT_URL": ours.recv(),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing")
    return boto3.resource("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]).create_bucket(Bucket="bench")


class Plain(Raw):
    """Signed in advance, so that a request costs no more than its bytes."""

    def __init__(self, client):
        self.client, self.opener = client, urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def requests(self, verb, action, tree, name):
        files = self.files(tree)
        keys = ({"Bucket": "bench", "Key": f"{name}/{number}"} for number in range(len(files)))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(action, [self.client.generate_presigned_url(verb, key) for key in keys], files))

    def save(self, tree, name):
        def put(url, parts):
            headers = {"Content-Length": sum(map(len, parts)), "Content-Type": "application/octet-stream"}
            self.opener.open(
                urllib.request.Request(url, [p.numpy().data for p in parts], headers, method="PUT")
            ).close()

        self.requests("put_object", put, tree, name)

    def restore(self, tree, name):
        def get(url, parts):
            with self.opener.open(url) as response:
                for part in parts:
                    response.readinto(part.numpy().data)

        self.requests("get_object", get, tree, name)


class PlainByArray(Plain):
    """Each large array has objects of its own, as in treeckpt. This shows what more requests cost."""

    def files(self, tree):
        large = {name: tensor for name, tensor in tree.items() if tensor.nbytes >= 1 << 20}
        groups = [
            *({name: tensor} for name, tensor in large.items()),
            {n: t for n, t in tree.items() if n not in large},
        ]
        return [file for group in groups for file in Plain.files(self, group)]


class Ours:
    def save(self, tree, name):
        treeckpt.save(tree, f"s3://bench/{name}")

    def restore(self, tree, name):
        treeckpt.restore(tree, f"s3://bench/{name}", inplace=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    tree = gpt2_adamw(parser.parse_args().scale)
    bucket = start_bucket(add_latency)
    client = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    tools = {"Plain requests": Plain(client), "Plain requests, by array": PlainByArray(client), "treeckpt": Ours()}
    seconds = {name: {"save": [], "restore": []} for name in tools}
    for number, name in enumerate(list(tools) * ROUNDS):
        bucket.objects.delete()
        target = {key: torch.zeros_like(tensor) for key, tensor in tree.items()}
        seconds[name]["save"].append(measured(tools[name].save, tree, number)[0])
        seconds[name]["restore"].append(measured(tools[name].restore, target, number)[0])
        assert all(torch.equal(target[key], tree[key]) for key in tree), name
    size = sum(tensor.nbytes for tensor in tree.values())
    print(f"moto, {size / 1e9:.2f} GB: median seconds (range), then the share of the plain requests' throughput.\n")
    rows = []
    for name, steps in seconds.items():
        shares = (statistics.median(seconds["Plain requests"][step]) / statistics.median(steps[step]) for step in steps)
        rows.append([name, *map(spread, steps.values()), *(f"{share:.0%}" for share in shares)])
    table(["", "Save", "Restore", "Save", "Restore"], rows)


if __name__ == "__main__":
    main()
