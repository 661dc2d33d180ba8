"""Runs a script under the real torchrun, with every socket on 127.0.0.1."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


class Job:
    """A torchrun agent and its ranks."""

    def __init__(self, agent, log):
        self.agent, self._log = agent, log

    @property
    def output(self):
        return Path(self._log).read_text()

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            agent = psutil.Process(self.agent.pid)
            return [agent, *agent.children(recursive=True)]
        return []

    def ranks(self):
        """The live process of each rank."""
        found = {}
        for process in self.processes()[1:]:
            with contextlib.suppress(psutil.Error, KeyError):
                found[int(process.environ()["RANK"])] = process
        return found

    def listening(self):
        """The addresses on which the job accepts connections."""
        connections = (one for process in self.processes() for one in process.net_connections())
        return {one.laddr.ip for one in connections if one.status == psutil.CONN_LISTEN}

    def finish(self, timeout=240):
        """Wait for the job to succeed, and return what it printed."""
        assert self.agent.wait(timeout) == 0, self.output[-5000:]
        return self.output


def torchrun(size, script, *arguments, max_restarts=0):
    """Start `script`, a path from the project's root, on `size` CPU ranks. None outlives the block."""
    command = [f"--nproc-per-node={size}", f"--max-restarts={max_restarts}", ROOT / script, *arguments]
    return _running("tests.torchrun", command)


def elastic_node(port, nodes, script, *arguments):
    """One node, with one rank, of a job whose agents meet in the store at `port`. `nodes` is a range, such as `2:3`."""
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    meeting.append("--rdzv-conf=is_host=false,last_call_timeout=15")
    command = [f"--nnodes={nodes}", "--max-restarts=3", *meeting, "-m", "tests.torchrun", "rank", ROOT / script]
    return _running("torch.distributed.run", [*command, *arguments], TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")


@contextlib.contextmanager
def _running(module, command, **variables):
    environment = (
        os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    )
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w") as log:
        agent = subprocess.Popen(
            [sys.executable, "-m", module, f"--log-dir={scratch}", *map(str, command)],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
        )
        job = Job(agent, log.name)
        try:
            yield job
        finally:
            for process in job.processes() if agent.poll() is None else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            agent.wait()


def _agent():
    """torchrun would listen on every interface, but it shares a server that its process has on the same port."""
    from torch.distributed import TCPStore, run

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _server = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    run.main(["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])


def _rank(script):
    """Where rank 0 hosts the store, it shares a server in the same way."""
    from torch.distributed import TCPStore

    if os.environ["RANK"] == "0":
        listener = socket.create_server(("127.0.0.1", port := int(os.environ["MASTER_PORT"])))
        _server = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    sys.argv, sys.path[0] = sys.argv[2:], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        _rank(sys.argv[2])
    else:
        _agent()
