"""Checkpoints that Orbax writes now, in each of its layouts, against the values that it was given."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch

LAYOUTS = list(itertools.product([True, False], repeat=3))


def write_all(folder):
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")
    import jax
    import jax.numpy as jnp
    import orbax.checkpoint as ocp
    from orbax.checkpoint import v1

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    weight = jax.device_put(counting(64, 48).numpy(), jax.NamedSharding(mesh, jax.P("a", "b")))
    tree = {
        "layers": [{"w": weight, "zeros": jnp.zeros(3, jnp.bfloat16)}, {"f8": jnp.ones(3, jnp.float8_e4m3fn)}],
        "nibbles": jnp.arange(-2, 2, dtype=jnp.int4),
        "key": jax.random.key(1),
        "numpy": np.arange(3),
        "values": (1.5, True, 2**40, "text", None, {}, []),
    }
    for ocdbt, zarr3, compress in LAYOUTS:
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3, use_compression=compress)
        ocp.Checkpointer(handler).save(folder / f"{ocdbt}-{zarr3}-{compress}", tree)
    ocp.PyTreeCheckpointer().save(folder / "slashes", {"a/b": "text", "u/v": weight})
    options = ocp.CheckpointManagerOptions(
        step_prefix="run", step_format_fixed_length=4, best_fn=lambda one: one["loss"]
    )
    with ocp.CheckpointManager(folder / "manager", options=options, metadata={"name": "tiny"}) as manager:
        for step in (9, 10):
            state = ocp.args.StandardSave({"w": weight + step})
            manager.save(step, args=state, metrics={"loss": 0.5}, custom_metadata={"step": step})
    items = {
        "config": ocp.args.JsonSave({"sizes": [1, 2]}),
        "array": ocp.args.ArraySave(weight),
        "key": ocp.args.JaxRandomKeySave(jax.random.key(5)),
    }
    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(folder / "items", ocp.args.Composite(**items))
    v1.save_checkpointables(folder / "v1", {"state": {"w": weight}, "config": {"name": "tiny"}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch(0, write_all, path := tmp_path_factory.mktemp("orbax"))
    return path


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_tree_has_its_values(layout, folder):
    path = folder / "-".join(map(str, layout))
    layers = [
        {"w": counting(64, 48), "zeros": torch.zeros(3).bfloat16()},
        {"f8": torch.ones(3).to(torch.float8_e4m3fn)},
    ]
    expected = {
        "layers": layers,
        "nibbles": torch.arange(-2, 2, dtype=torch.int8),
        "key": torch.tensor([0, 1], dtype=torch.uint32),
        "numpy": np.arange(3),
        "values": [1.5, True, 2**40, "text", None, {}, []],
    }
    assert_same(treeckpt.restore(None, path), expected)
    assert_same(treeckpt.open(path)["layers.0.w"][30:40, 20:30], counting(64, 48)[30:40, 20:30])
    assert treeckpt.verify(path).ok


def test_a_manager_gives_its_latest_step_with_its_metadata(folder):
    checkpoint = treeckpt.open(folder / "manager")
    assert checkpoint.path.endswith("run_0010") and checkpoint.metadata == {"step": 10}
    assert_same(treeckpt.restore(None, checkpoint), {"default": {"w": counting(64, 48) + 10}, "metrics": {"loss": 0.5}})


def test_items_of_other_handlers_and_of_the_newer_interface_and_keys_with_slashes(folder):
    items = treeckpt.restore(None, folder / "items")
    assert_same(items["array"], {"checkpoint": counting(64, 48)})
    assert items["config"] == {"sizes": [1, 2]} and items["key"]["jax_random_key"]["checkpoint"].tolist() == [0, 5]
    assert_same(treeckpt.restore(None, folder / "v1"), {"state": {"w": counting(64, 48)}, "config": {"name": "tiny"}})
    assert_same(treeckpt.restore(None, folder / "slashes"), {"a/b": "text", "u/v": counting(64, 48)})


def test_jax_is_not_imported(folder):
    paths = list(map(str, folder.iterdir()))
    code = f"import sys, treeckpt; [treeckpt.restore(None, path) for path in {paths}]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "treeckpt.formats.orbax" in modules and not {"jax", "jaxlib", "orbax"} & set(modules)
