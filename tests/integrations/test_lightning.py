"""Real Trainers stop and resume, and are compared with runs that never stopped and never used treeckpt."""

import argparse
import collections
import datetime
import enum
import math
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import treeckpt
from tests.core.hooked import Gain, OldGain
from tests.docs import blocks
from tests.helpers import assert_same
from tests.launch import launch

L = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy  # noqa: E402

from treeckpt.integrations.lightning import TreeCheckpointIO, TreeModelParallelStrategy  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
DATA = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
LOSSES = [5.0, 1.0, 4.0, 2.0, 3.0]


class Model(L.LightningModule):
    def __init__(self, seed=0, width=7, extra=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.Tanh())
        self.head = nn.Linear(width, 6)

    def configure_model(self):
        if self.device_mesh is None or isinstance(self.head.weight, DTensor):
            return
        if self.device_mesh["tensor_parallel"].size() > 1:
            parallelize_module(
                self.head, self.device_mesh["tensor_parallel"], ColwiseParallel(output_layouts=Replicate())
            )
        else:
            for part in (self.net, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, _):
        self.log("loss", LOSSES[self.current_epoch], on_step=False, on_epoch=True)
        return (self.head(self.net(batch)) - batch).square().mean()

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        groups = [{"params": self.head.parameters(), "lr": 0.05}, {"params": self.net.parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]


class Seen(L.Callback):
    """State that differs between ranks, and in one part is sharded."""

    def __init__(self):
        self.state = {"batches": 0}

    def on_train_batch_end(self, trainer, module, *_):
        self.state = {"batches": self.state["batches"] + 1, "rank": trainer.global_rank, "bias": module.head.bias.data}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Launched(LightningEnvironment):
    """The ranks exist already."""

    creates_processes_externally = True


def trainer_for(kind, epochs, folder=None, *, ours=True, **checkpointing):
    size = dist.get_world_size() if dist.is_initialized() else 1
    plugins, strategy = [TreeCheckpointIO()] * (ours and kind != "fsdp2"), "auto"
    if kind != "single":
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        plugins.append(Launched())
        parallel = TreeModelParallelStrategy if ours else ModelParallelStrategy
        strategy = DDPStrategy() if kind == "ddp" else parallel(*((1, size) if kind == "tp" else (size, 1)))
    settings = {"monitor": "loss", "save_top_k": 2, "save_last": True, "filename": "{epoch}"} | checkpointing
    saving = [ModelCheckpoint(folder, **settings)] if folder else []
    return L.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=strategy,
        plugins=plugins,
        max_epochs=epochs,
        callbacks=[Seen(), EarlyStopping("loss", patience=9), *saving],
        enable_checkpointing=bool(folder),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    return tree.full_tensor() if isinstance(tree, DTensor) else tree


def fit(kind, epochs, folder=None, *, resume=None, model=None, **settings):
    """What training left. A resumed model starts from other weights."""
    trainer, model = trainer_for(kind, epochs, folder, **settings), model or Model(seed=int(resume is not None))
    trainer.fit(model, DataLoader(DATA, batch_size=4), ckpt_path=resume)
    optimizer = trainer.optimizers[0]
    return {
        "weights": whole(dict(model.state_dict())),
        "moments": {name: whole(optimizer.state[p]) for name, p in model.named_parameters()},
        "lr": [group["lr"] for group in optimizer.param_groups],
        "step": trainer.global_step,
        "batches": trainer.callbacks[0].state["batches"],
    }


def stop_and_resume(kind, folder):
    expected = fit(kind, 5, ours=False)
    fit(kind, 3, folder)
    assert_same(fit(kind, 5, folder, resume=folder / "last.ckpt"), expected)


@pytest.mark.parametrize(("kind", "size"), [("single", 0), ("ddp", 2), ("fsdp2", 2)])
def test_a_resumed_run_equals_an_uninterrupted_one_and_keeps_the_best_two(tmp_path, kind, size):
    launch(size, stop_and_resume, kind, tmp_path) if size else stop_and_resume(kind, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert all(treeckpt.verify(path).ok for path in tmp_path.iterdir())
    last = treeckpt.open(tmp_path / "last.ckpt")
    assert (last.format, last.world_size) == ("treeckpt", 2 if kind == "fsdp2" else 1)
    assert last["callbacks.Seen.rank"] == 0
    assert_same(last["callbacks.Seen.bias"].read(), last["state_dict.head.bias"].read())


def change_strategy(folder):
    """With no epoch left to run, a fit only loads."""
    for ours in (True, False):
        for writer in ("ddp", "fsdp2"):
            saved = fit(writer, 2, folder / f"{writer}-{ours}", ours=ours)
            for reader in ("ddp", "fsdp2") if ours or writer == "ddp" else ("fsdp2",):
                loaded = fit(reader, 2, resume=folder / f"{writer}-{ours}/last.ckpt")
                for run in (saved, loaded):
                    run["weights"] = {name: value for name, value in run["weights"].items() if "running" not in name}
                assert_same(loaded, saved)
    stop_and_resume("tp", folder / "tp")
    expected = fit("fsdp2", 2, ours=False)
    assert_same(fit("tp", 2, resume=folder / "fsdp2-True/last.ckpt")["moments"], expected["moments"])
    return expected


def test_checkpoints_move_between_strategies_and_lightnings_own_still_load(tmp_path):
    expected = launch(2, change_strategy, tmp_path)[0]
    path = tmp_path / "fsdp2-True/last.ckpt"
    assert_same(fit("single", 2, resume=path), expected)
    assert_same(launch(1, resume_fsdp2, path)[0], expected)
    with pytest.raises(treeckpt.CheckpointError, match="sharded strategies"):
        fit("single", 2, resume=tmp_path / "fsdp2-False/last.ckpt")
    treeckpt.export(path, tmp_path / "plain.ckpt", format="torch")
    assert_same(fit("single", 2, resume=tmp_path / "plain.ckpt", ours=False), expected)


def resume_fsdp2(path):
    return fit("fsdp2", 2, resume=path)


class Renaming(Model):
    def on_save_checkpoint(self, checkpoint):
        state = checkpoint["state_dict"]
        state["old"] = state.pop("head.weight")
        for name in [name for name in state if name.startswith("net.1.")]:
            del state[name]

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.weight"] = checkpoint["state_dict"].pop("old")


def edit_in_hooks(folder):
    saved = fit("fsdp2", 1, folder, model=Renaming(), save_weights_only=True)["weights"]
    model, path, batches = Renaming(seed=1), folder / "last.ckpt", DataLoader(DATA, batch_size=4)
    with pytest.raises(treeckpt.MismatchError, match=r"missing +net\.1\.weight"):
        trainer_for("fsdp2", 1).validate(model, batches, ckpt_path=path, verbose=False)
    model.strict_loading = False
    with pytest.raises(KeyError, match="save_weights_only"):
        fit("fsdp2", 2, resume=path, model=model)
    model = Renaming(seed=2)
    model.strict_loading = False
    trainer_for("fsdp2", 1).validate(model, batches, ckpt_path=path, verbose=False)
    loaded = whole(dict(model.state_dict()))
    assert_same([loaded["head.weight"], loaded["net.0.weight"]], [saved["head.weight"], saved["net.0.weight"]])
    assert_same(loaded["net.1.weight"], torch.ones(7))


def test_hooks_edit_a_sharded_state_dict_and_weights_alone_validate(tmp_path):
    launch(2, edit_in_hooks, tmp_path)
    assert "state_dict.old" in treeckpt.open(tmp_path / "last.ckpt")


def test_last_as_a_link_resumes_and_is_never_written_through(tmp_path):
    fit("single", 2, tmp_path, save_last="link")
    assert os.readlink(tmp_path / "last.ckpt") == "epoch=1.ckpt"
    assert_same(fit("single", 4, tmp_path, resume="last"), fit("single", 4, ours=False))
    assert [treeckpt.open(tmp_path / name)["epoch"] for name in ("epoch=1.ckpt", "last.ckpt")] == [1, 3]


def test_a_run_that_began_with_lightnings_files_goes_on_in_the_same_folder(tmp_path):
    fit("single", 3, tmp_path, ours=False)
    assert_same(fit("single", 5, tmp_path, resume=tmp_path / "last.ckpt"), fit("single", 5, ours=False))
    found = {path.name: path.is_dir() for path in tmp_path.iterdir()}
    assert found == {"epoch=1.ckpt": False, "epoch=3.ckpt": True, "last.ckpt": True}


def test_hyperparameters_with_any_object_are_saved_with_one_warning(tmp_path):
    extra = {"args": argparse.Namespace(root=Path("a/b"), act=nn.ReLU), "loss": nn.MSELoss(), "shape": (2, 3)}
    with pytest.warns(treeckpt.CheckpointWarning, match=r"extra\.args\.act, hyper_parameters\.extra\.loss") as seen:
        fit("single", 2, tmp_path, model=Model(extra=extra))
    assert sum(warning.category is treeckpt.CheckpointWarning for warning in seen) == 1
    assert TreeCheckpointIO().load_checkpoint(tmp_path / "last.ckpt")["hyper_parameters"]["extra"] == {
        "args": argparse.Namespace(root=Path("a/b"), act="torch.nn.modules.activation.ReLU"),
        "loss": "MSELoss()",
        "shape": (2, 3),
    }


class Phase(enum.Enum):
    WARM = 1


@pytest.mark.parametrize(
    "value", [{Phase.WARM: 1}, collections.OrderedDict({1: 1, "1": 2}), torch.empty(2, device="meta")]
)
def test_no_hyperparameter_stops_a_save(tmp_path, value):
    with pytest.warns(treeckpt.CheckpointWarning, match=r"hyper_parameters\.odd\. "):
        TreeCheckpointIO().save_checkpoint({"hyper_parameters": {"odd": value, "lr": 0.5}}, tmp_path / "a.ckpt")
    loaded = TreeCheckpointIO().load_checkpoint(tmp_path / "a.ckpt")["hyper_parameters"]
    assert loaded["lr"] == 0.5 and isinstance(loaded["odd"], str)


class Wave(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.shape = math.cos
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * self.shape(self.last_epoch / 4) for lr in self.base_lrs]


class Waving(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [Wave(optimizer)]


def test_a_scheduler_keeps_the_function_that_it_was_built_with(tmp_path):
    fit("single", 1, tmp_path, model=Waving())
    resumed = fit("single", 3, resume=tmp_path / "last.ckpt", model=Waving(seed=1))
    assert_same(resumed, fit("single", 3, model=Waving(), ours=False))


def test_an_optimizer_that_was_saved_by_name_still_takes_another_group(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([model.weight], lr=0.5)
    treeckpt.save({"state_dict": model, "optimizer_states": [optimizer]}, tmp_path)
    optimizer.load_state_dict(TreeCheckpointIO().load_checkpoint(tmp_path)["optimizer_states"][0])
    optimizer.add_param_group({"params": [model.bias]})
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]


def test_the_state_of_callbacks_keeps_its_types_or_is_refused(tmp_path):
    plugin, path = TreeCheckpointIO(), tmp_path / "a.ckpt"
    state = {
        "milestones": collections.Counter([1, 3, 3]),
        "recent": collections.deque([0.5, Path("x")], maxlen=4),
        "seen": collections.defaultdict(list, {0: [torch.Size([2])]}),
        "waited": datetime.timedelta(days=1, microseconds=3),
    }
    weights = nn.BatchNorm1d(2).state_dict()
    plugin.save_checkpoint({"callbacks": {"A{'b': 1.5}": state}, "state_dict": weights}, path)
    with pytest.raises(treeckpt.UnsupportedLeafError, match=r"callbacks\.A\.f.*register"):
        plugin.save_checkpoint({"callbacks": {"A": {"f": print}}}, path)
    for thing in (nn.Linear(1, 1), torch.Generator(), Phase.WARM):
        with pytest.raises(treeckpt.UnsupportedLeafError, match=r"At kept: .* would come back as plain data"):
            plugin.save_checkpoint({"kept": thing}, path)
    loaded = plugin.load_checkpoint(path)
    assert repr(loaded["callbacks"]) == repr({"A{'b': 1.5}": state})
    assert loaded["state_dict"]._metadata == weights._metadata


def save_and_die(path):
    os.rename = lambda *_: os._exit(1)
    TreeCheckpointIO().save_checkpoint({"epoch": 1}, path)


def test_an_unfinished_save_has_no_name_that_lightning_would_resume_from(tmp_path):
    launch(0, save_and_die, tmp_path / "last.ckpt", may_die=True)
    assert [name.startswith(".") and "ckpt_" not in name for name in os.listdir(tmp_path)] == [True]
    with pytest.raises(FileNotFoundError):
        TreeCheckpointIO().load_checkpoint(tmp_path / "last.ckpt")
    TreeCheckpointIO().save_checkpoint({"epoch": 2}, tmp_path / "last.ckpt")
    assert os.listdir(tmp_path) == ["last.ckpt"]


def test_removal_spares_other_files_and_what_a_link_points_to(tmp_path):
    plugin, path = TreeCheckpointIO(), tmp_path / "a.ckpt"
    plugin.save_checkpoint({"w": torch.ones(2)}, path)
    (tmp_path / "link.ckpt").symlink_to(path)
    (path / "notes.txt").write_text("mine")
    plugin.remove_checkpoint(tmp_path / "link.ckpt")
    assert treeckpt.verify(path).ok
    plugin.remove_checkpoint(path)
    plugin.remove_checkpoint(tmp_path / "absent.ckpt")
    assert [found.name for found in tmp_path.rglob("*")] == ["a.ckpt", "notes.txt"]


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"Model": Model, "batches": DataLoader(DATA, batch_size=4)}
    for block in blocks("docs/lightning.md"):
        block.run(names)
    assert names["trainer"].current_epoch == 4
    assert_same(names["model"].state_dict(), names["trainer"].model.state_dict())
    assert isinstance(names["strategy"], ModelParallelStrategy)


def test_the_lazy_weights_that_the_strategy_loads_keep_their_versions(tmp_path):
    old, strategy = OldGain(), TreeModelParallelStrategy()
    strategy.broadcast = lambda path: path
    treeckpt.save({"state_dict": old}, tmp_path)
    assert_same(treeckpt.restore(Gain(), strategy.load_checkpoint(tmp_path)["state_dict"]).gain.data, old.gain.data / 2)
