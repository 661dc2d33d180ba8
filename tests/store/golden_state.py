"""The golden checkpoints of unusual values and optimizer state, which release 0.2 was the first to store.

`python -m tests.store.golden_state` writes only those that are absent. All arithmetic here is exact.
"""

import collections
import io
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

import treeckpt
from tests.core.toy_optimizers import Average, Holder, factored
from tests.helpers import counting
from tests.launch import launch
from tests.store.golden import GOLDEN, GOLDEN_2


def linear():
    model = nn.Linear(3, 2)
    model.weight.data, model.bias.data = counting(2, 3), counting(2)
    return model


def packed_weights(start):
    weight = torch.quantize_per_tensor(counting(2, 4, start=start), 0.5, 0, torch.qint8)
    return torch.ops.quantized.linear_prepack(weight, counting(2, start=start))


def registered_values(start):
    moved = io.BytesIO(b"moved" * start)
    moved.seek(2 * start)
    return {"buffer": io.BytesIO(b"\0\xff" * start), "moved": moved, "packed": packed_weights(start)}


def unusual_state(*, filled):
    model = linear()
    optimizer, average, holder = factored(model.parameters()), Average(model), Holder(model.parameters())
    if filled:
        total, window = counting(5), collections.deque([counting(2)], maxlen=3)
        optimizer.state[model.weight] = {"columns": counting(3, 2).T, "total": total}
        optimizer.state[model.bias] = {"window": window, "total": total}
        optimizer.state["calls"] = 7
        holder.inner.state[model.bias] = {"step": torch.tensor(1.0), "exp_avg": counting(2)}
        average.update()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average, "holder": holder}


def jagged():
    return torch.nested.nested_tensor([counting(size, 3, start=size) for size in (2, 0, 4)], layout=torch.jagged)


def state_without_slots(*, filled):
    model = linear()
    optimizer = factored(model.parameters())
    if filled:
        optimizer.state[model.weight] = counting(2, 3, start=10)
    return {"model": model, "optimizer": optimizer}


class Scaled(torch.Tensor):
    """A subclass with a code for each element, and one scale for all of them."""

    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Scaled(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        assert function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default), function
        return Scaled(args[0].codes, args[0].scale)


def sharded_state(start):
    """On two ranks. With `start=0`, the optimizer is new."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    model = nn.ParameterDict({"w": nn.Parameter(distribute_tensor(counting(4, 2, start=start), mesh, [Shard(0)]))})
    optimizer = factored(model.parameters())
    if start:
        optimizer.state[model.w] = {
            "plain": counting(3),
            "replicated": distribute_tensor(counting(4, 2), mesh, [Replicate()]),
            "columns": distribute_tensor(counting(4, 2), mesh, [Shard(1)]),
            "rows": distribute_tensor(counting(4), mesh, [Shard(0)]),
        }
    codes = counting(4, 2, dtype=torch.int8, start=start).chunk(2)[dist.get_rank()].clone()
    spec = DTensorSpec(mesh, (Shard(0),), TensorMeta(torch.Size([4, 2]), (2, 1), torch.float32))
    scaled = DTensor(Scaled(codes, torch.tensor(start / 2)), spec, requires_grad=False)
    return {"model": model, "optimizer": optimizer, "scaled": scaled}


def write_sharded_state(path):
    treeckpt.save(sharded_state(1), path)


WRITERS = {
    GOLDEN_2 / "registered_values": lambda path: treeckpt.save(registered_values(1), path),
    GOLDEN / "unusual_state": lambda path: treeckpt.save(unusual_state(filled=True), path),
    GOLDEN / "sharded_state": lambda path: launch(2, write_sharded_state, path),
    GOLDEN_2 / "jagged": lambda path: treeckpt.save({"rows": jagged()}, path),
    GOLDEN_2 / "state_without_slots": lambda path: treeckpt.save(state_without_slots(filled=True), path),
}

if __name__ == "__main__":
    from tests.store import golden_state  # Ranks find their functions by this name.

    for path, write in golden_state.WRITERS.items():
        if not path.exists():
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                write(path)
