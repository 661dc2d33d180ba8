"""examples/node_local.py on three real torchrun agents, of which one is killed and loses its disk."""

import contextlib
import re
import runpy
import shutil
import socket
import time

import psutil
import torch
import torch.distributed as dist

import treeckpt
from tests.torchrun import ROOT, elastic_node

STEPS = 120


def test_a_job_loses_a_node_and_ends_on_fewer_ranks_as_one_process_would(tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _rendezvous = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    settings = f"--backing={tmp_path / 'lasting'}", f"--steps={STEPS}", "--every=2", "--timeout=30"
    folders = [tmp_path / f"node{number}" for number in range(3)]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(elastic_node(port, "2:3", "examples/node_local.py", folder, *settings))
            for folder in folders
        ]
        seen = 0
        while seen < 6:
            assert all(node.agent.poll() is None for node in nodes), [node.output[-3000:] for node in nodes]
            time.sleep(0.02)
            seen = min(treeckpt.CheckpointManager(folder).latest_step or 0 for folder in folders)
        lost = next(number for number, node in enumerate(nodes) if 0 in node.ranks())
        addresses = nodes[lost].listening()
        for process in nodes[lost].processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        nodes[lost].agent.wait()
        shutil.rmtree(folders[lost], ignore_errors=True)
        assert addresses == {"127.0.0.1"} and not (tmp_path / "lasting").exists()
        output = nodes[lost].output + "".join(node.finish() for node in nodes if node is not nodes[lost])

    lives = sorted((int(step), int(size)) for step, size in re.findall(r"from step (\d+) on (\d) ranks", output))
    assert lives[0] == (0, 3) and lives[-1][1] == 2 and seen <= lives[-1][0] < STEPS, lives

    example = runpy.run_path(str(ROOT / "examples/train.py"))
    model = example["make_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, STEPS + 1):
        inputs, targets = example["make_batch"](step)
        (model(inputs) - targets).square().sum(1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    saved = treeckpt.restore(None, tmp_path / "lasting" / str(STEPS))
    torch.testing.assert_close(saved["model"], dict(model.state_dict()), atol=2e-4, rtol=0)
