"""Several ranks on one machine: resharding beside DCP, and the bytes that are read for each byte needed."""

import argparse
import pathlib
import shutil
import statistics
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import treeckpt
from tests.benchmarks.measure import measured, spread, table
from tests.helpers import bytes_read
from tests.launch import launch
from tests.ranks.layouts import mesh

ROUNDS = 7


def timed(function, *args):
    dist.barrier()
    return measured(lambda: (function(*args), dist.barrier()))[0]


def trained(layers, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 4096), nn.Linear(4096, 1024)) for _ in range(layers)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh("dp"))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def arrays(state):
    slots = [
        state["optimizer"].state[p][name] for p in state["model"].parameters() for name in ("exp_avg", "exp_avg_sq")
    ]
    return [array.to_local().detach() for array in (*state["model"].parameters(), *slots)]


def total(state):
    """The sum of all the bits, which does not depend on the sharding."""
    sums = torch.stack([array.view(torch.int32).sum() for array in arrays(state)])
    dist.all_reduce(sums)
    return sums.tolist()


def dcp_state(state):
    return dict(zip(state, get_state_dict(*state.values()), strict=True))


def dcp_restore(state, path):
    dcp.load(found := dcp_state(state), checkpoint_id=path)
    set_state_dict(*state.values(), model_state_dict=found["model"], optim_state_dict=found["optimizer"])


SAVE = {"treeckpt": treeckpt.save, "DCP": lambda state, path: dcp.save(dcp_state(state), checkpoint_id=path)}
RESTORE = {"treeckpt": treeckpt.restore, "DCP": dcp_restore}


def saves(folder, layers):
    state, seconds = trained(layers, 0), {name: [] for name in SAVE}
    for name in list(SAVE) * ROUNDS:
        if dist.get_rank() == 0:
            shutil.rmtree(folder / name, ignore_errors=True)
        seconds[name].append(timed(SAVE[name], state, folder / name))
    return seconds, total(state)


def restores(folder, layers, expected):
    state, seconds = trained(layers, 1), {name: [] for name in RESTORE}
    for name in list(RESTORE) * ROUNDS:
        torch._foreach_zero_(arrays(state))
        seconds[name].append(timed(RESTORE[name], state, folder / name))
        assert total(state) == expected, name
    return seconds


def traffic(folder, layers):
    def values(placement):
        wholes = (torch.rand(4096, 4096, generator=torch.Generator().manual_seed(n)) for n in range(layers // 2 or 1))
        return {
            str(n): distribute_tensor(whole, mesh("dp"), [placement], src_data_rank=None)
            for n, whole in enumerate(wholes)
        }

    def ours(**settings):
        return lambda tree: treeckpt.restore(tree, folder / "rows", inplace=True, options=treeckpt.Options(**settings))

    treeckpt.save(values(Shard(0)), folder / "rows")
    dcp.save(values(Shard(0)), checkpoint_id=folder / "rows-dcp")
    cases = {
        "Rows to columns, treeckpt": (Shard(1), ours()),
        "Rows to columns, `share_reads=True`": (Shard(1), ours(share_reads=True)),
        "Rows to columns, DCP": (Shard(1), lambda tree: dcp.load(tree, checkpoint_id=folder / "rows-dcp")),
        "Rows to replicas, treeckpt": (Replicate(), ours()),
        "Rows to replicas, `share_reads=True`": (Replicate(), ours(share_reads=True)),
    }
    rows = []
    for name, (placement, restore) in cases.items():
        expected, seconds = values(placement), []
        for _ in range(ROUNDS):
            tree, start = {key: torch.zeros_like(value) for key, value in expected.items()}, bytes_read()
            seconds.append(timed(restore, tree))
            dist.all_reduce(read := torch.tensor(bytes_read() - start))
            assert all(torch.equal(tree[key].to_local(), expected[key].to_local()) for key in tree), name
        rows.append([name, spread(seconds), f"{read / (len(tree) << 26):.2f}"])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    layers = max(1, round(8 * parser.parse_args().scale))
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        saved, expected = launch(2, saves, folder, layers)[0]
        steps = {"Save on 2 ranks": saved, "Warm restore on 3": launch(3, restores, folder, layers, expected)[0]}
        print(f"FSDP2 model and AdamW, {layers * 0.1007:.2f} GB: median seconds (range).\n")
        rows = [
            [
                step,
                *map(spread, found.values()),
                f"{statistics.median(found['DCP']) / statistics.median(found['treeckpt']):.2f}",
            ]
            for step, found in steps.items()
        ]
        table(["", "treeckpt", "DCP", "DCP over treeckpt"], rows)
        table(["On 4 ranks", "Seconds", "Copies read"], launch(4, traffic, folder, layers)[0])


if __name__ == "__main__":
    main()
