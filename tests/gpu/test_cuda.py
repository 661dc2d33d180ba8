"""Everything that needs a real CUDA device. `make test-gpu` runs this, and it needs only pytest beside treeckpt."""

import copy
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def spawned_ranks(monkeypatch):
    """A fork cannot use CUDA if one of the fork server's imports has asked whether there is a device."""
    monkeypatch.setattr("tests.launch.CONTEXT", multiprocessing.get_context("spawn"))


def state_on(device, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600)).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": treeckpt.RNG()}


def step(state):
    inputs = counting(4, 600).sin().to(next(state["model"].parameters()).device)
    state["model"](inputs).sin().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def save_from_cuda(path):
    state = state_on("cuda:0", 0)
    step(state)
    treeckpt.save(state, path)
    return {name: value.cpu() for name, value in state["model"].state_dict().items()}


def restore_to(device, path, expected):
    if device != "cpu":
        torch.cuda.set_device(device)
    state = treeckpt.restore(state_on("meta", 1), path, device=device)
    assert_same(state["model"].state_dict(), expected)
    assert {slots["exp_avg"].device for slots in state["optimizer"].state.values()} == {torch.device(device)}
    assert treeckpt.restore(None, path)["model"]["0.weight"].is_cpu
    if not torch.cuda.is_initialized():
        return []
    step(state)
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def test_a_checkpoint_restores_to_the_templates_device_and_initialises_no_other(tmp_path):
    # Each launch is a fresh process, where no device is initialised yet.
    (expected,) = launch(0, save_from_cuda, tmp_path)
    last = torch.cuda.device_count() - 1
    assert launch(0, restore_to, "cpu", tmp_path, expected) == [[]]
    assert launch(0, restore_to, f"cuda:{last}", tmp_path, expected) == [[last]]


def test_work_on_a_side_stream_is_saved_and_the_generator_resumes(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(10**9)
        values += 1
        treeckpt.save({"values": values, "rng": treeckpt.RNG()}, tmp_path)
    expected = torch.rand(3, device="cuda")
    restored = treeckpt.restore({"values": values, "rng": treeckpt.RNG()}, tmp_path)
    assert restored["values"].is_cuda
    assert_same([restored["values"], torch.rand(3, device="cuda")], [torch.ones(1 << 20), expected])


def fsdp2_on_nccl(path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(dist.get_rank())
    group = dist.new_group(backend="nccl")

    def sharded(device):
        state = state_on(device, 0)
        fully_shard(state["model"][0], mesh=DeviceMesh.from_group(group, "cuda"))
        return {"model": state["model"][0], "optimizer": torch.optim.AdamW(state["model"][0].parameters())}

    original = sharded("cuda")
    step(original)
    options = treeckpt.Options(group=group, overlap=True, share_reads=True)
    treeckpt.save(original, path / "plain", options=options)
    future = treeckpt.save_async(original, path / "overlapped", options=options)
    step(original)
    future.result()
    for name in ("plain", "overlapped"):
        resumed = treeckpt.restore(sharded("meta"), path / name, options=options)
        step(resumed)
        assert_same(resumed["model"].weight.full_tensor(), original["model"].weight.full_tensor())


def test_fsdp2_resumes_on_nccl(tmp_path):
    launch(min(2, torch.cuda.device_count()), fsdp2_on_nccl, tmp_path)


def shared_reads(backend, path):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    rank, values = dist.get_rank(), counting(512, 512)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    options = treeckpt.Options(group=dist.new_group(backend=backend), share_reads=True)
    treeckpt.save({"columns": values, "whole": values + 1}, path, options=options)
    own = treeckpt.Sharded(torch.zeros(512, 256, device="cuda"), (512, 512), (0, 256 * rank))
    tree = treeckpt.restore({"columns": own, "whole": torch.zeros(512, 512, device="cuda")}, path, options=options)
    assert torch.equal(tree["columns"].boxes[0][0].cpu(), values.chunk(2, dim=1)[rank])
    assert torch.equal(tree["whole"].cpu(), values + 1)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ranks_share_their_reads_into_cuda_tensors(backend, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a device for each of two ranks")
    launch(2, shared_reads, backend, tmp_path)


def test_a_snapshot_lies_between_the_kernels_before_and_after_it(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(1 << 24, device="cuda")
        for _ in range(100):
            weight += 1
        future = treeckpt.save_async({"weight": weight, "turned": weight.view(1 << 12, -1).T}, tmp_path)
        weight.zero_()
    future.result()
    assert all(bool((leaf == 100).all()) for leaf in treeckpt.restore(None, tmp_path).values())


def test_a_fused_step_waits_for_an_overlapped_snapshot(tmp_path):
    model = nn.ParameterList(torch.rand(1 << 24, device="cuda") for _ in range(8))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1.0, fused=True)}
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    for number in range(3):
        state["optimizer"].step()
        expected = copy.deepcopy(model.state_dict())
        future = treeckpt.save_async(state, tmp_path / str(number), options=treeckpt.Options(overlap=True))
        state["optimizer"].step()
        future.result()
        saved = treeckpt.restore(None, tmp_path / str(number), at="model", device="cuda")
        assert all(torch.equal(saved[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("save", [treeckpt.save, lambda *arguments: treeckpt.save_async(*arguments).result()])
def test_views_and_dtypes_keep_their_values(save, tmp_path):
    def views(device):
        numbers = torch.complex(counting(600, 600), counting(600, 600, start=7)).to(device)
        tree = {"conjugate": numbers.conj(), "negated": numbers.conj().imag, "columns": numbers.real[:, 5:9]}
        return tree | {"scalar": numbers.real[3, 4], "half": numbers.real.bfloat16(), "mask": numbers.real > 9}

    save(views("cuda"), tmp_path)
    template = {name: torch.zeros_like(view) for name, view in views("cuda").items()}
    for tree in (treeckpt.restore(None, tmp_path), treeckpt.restore(template, tmp_path, inplace=True)):
        assert all(torch.equal(tree[name].cpu(), view) for name, view in views("cpu").items())


def test_transforms_of_cuda_tensors():
    tree = treeckpt.transforms.cast(treeckpt.transforms.permute({"x": counting(2, 3).cuda()}, "x", (1, 0)), torch.half)
    result = treeckpt.restore(treeckpt.abstract(tree), tree)["x"]
    assert result.is_cuda
    assert_same(result.cpu(), counting(2, 3).T.half())


def test_exported_cuda_tensors_load_on_the_cpu(tmp_path):
    options = treeckpt.Options(max_inflight_bytes=64)
    treeckpt.export({"a": counting(9, 9).cuda()}, tmp_path / "a.pt", format="torch", options=options)
    assert torch.equal(torch.load(tmp_path / "a.pt")["a"], counting(9, 9))
