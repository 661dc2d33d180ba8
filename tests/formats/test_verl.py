"""verl's FSDP2 files against their live values, also under other names. Other layouts are in tests/integrations."""

import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import treeckpt
from tests.formats.test_cases import CASES, DATA
from tests.helpers import assert_same

RUN = DATA / "verl_fsdp2/ckpt"
ACTOR = RUN / "global_step_3/actor"
EXPECTED = load_file(DATA / "verl_fsdp2/expected.safetensors")
WEIGHTS = {key.removeprefix("model/"): value for key, value in EXPECTED.items() if key.startswith("model/")}
(NAMES,) = CASES["verl_fsdp2"]["param_groups"]


def name_of(kind, rank, size=2):
    return f"{kind}_world_size_{size}_rank_{rank}.pt"


@pytest.fixture
def actor(tmp_path):
    return shutil.copytree(ACTOR, tmp_path / "actor")


def assert_moments(state):
    assert len(state) == len(NAMES) - 1
    for position, slots in state.items():
        assert slots["step"] == 3
        for slot in ("exp_avg", "exp_avg_sq"):
            assert_same(slots[slot], EXPECTED[f"optim/{NAMES[position]}/{slot}"])


@pytest.mark.parametrize("path", [RUN, ACTOR.parent, ACTOR])
def test_the_sample_has_whole_tensors_and_each_ranks_generators(path, tmp_path):
    checkpoint = treeckpt.open(path)
    assert (checkpoint.format, checkpoint.world_size, checkpoint.metadata["FSDP_version"]) == ("verl", 2, 2)
    assert checkpoint["model.lm_head.weight"] is checkpoint["model.model.embed_tokens.weight"]
    assert treeckpt.verify(path).ok
    treeckpt.save(checkpoint.tree, tmp_path)
    extras = [torch.load(ACTOR / name_of("extra_state", rank), weights_only=False) for rank in range(2)]
    for tree in (treeckpt.restore(None, checkpoint), treeckpt.restore(None, tmp_path)):
        assert list(tree) == ["model", "optimizer", "extra_state"]
        assert_same(dict(tree["model"]), WEIGHTS)
        assert_moments(tree["optimizer"]["state"])
        rng = {rank: extra["rng"] for rank, extra in enumerate(extras)}
        assert_same(tree["extra_state"], extras[0] | {"rng": rng})


def plain_state():
    """The sample's model and optimizer in one process, with zeros for weights."""
    model = nn.Module()
    for name in [*NAMES, "lm_head.weight", "model.scale"]:
        *above, last = name.split(".")
        module = model
        for key in above:
            if not hasattr(module, key):
                module.add_module(key, nn.Module())
            module = getattr(module, key)
        zeros = torch.zeros_like(WEIGHTS[name])
        setattr(module, last, nn.Buffer(zeros) if last == "scale" else nn.Parameter(zeros))
    model.lm_head.weight = model.model.embed_tokens.weight
    return {"model": model, "optimizer": torch.optim.AdamW(map(model.get_parameter, NAMES))}


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_a_missing_file_is_named_and_a_whole_kind_may_be_absent(kind, actor):
    if kind == "optim":  # Older releases write none.
        (actor / "fsdp_config.json").unlink()
    for rank in range(2):
        data = (file := actor / name_of(kind, rank)).read_bytes()
        file.unlink()
        with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{file.name} is missing") as caught:
            treeckpt.open(actor)
        assert treeckpt.verify(actor).problems == (str(caught.value),)
        file.write_bytes(data)
    for rank in range(2):
        (actor / name_of(kind, rank)).unlink()
    assert [key[:5] for key in treeckpt.open(actor).tree] == [
        key for key in ("model", "optim", "extra") if key != kind[:5]
    ]


def rewrite(path, change):
    """Change the members of a `torch.save` file, and keep its CRCs true."""
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    changed = {name: change(name, content) for name, content in members.items()}
    assert changed != members
    with zipfile.ZipFile(path, "w") as new:
        for name, content in changed.items():
            new.writestr(name, content)


def replacing(old, new):
    return lambda name, content: content.replace(old, new)


THREE, FOUR = (torch.tensor(float(step)).numpy().tobytes() for step in (3, 4))


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("optim", lambda name, content: FOUR if content == THREE else content, r"differ in state\.0\.step"),
        ("optim", replacing(b"amsgrad", b"another"), "differ in param_groups"),
        ("extra_state", replacing(b"last_epoch", b"next_epoch"), "differ in lr_scheduler"),
        ("model", replacing(b"norm.bias", b"norm.gain"), "differ in the names of their tensors"),
        ("model", replacing(b"K\x0bK\x05", b"K\x0bK\x06"), "has a shard of"),
    ],
    ids=["step", "settings", "scheduler", "names", "shapes"],
)
def test_a_file_of_another_save_is_refused_by_name(kind, change, reason, actor):
    rewrite(actor / name_of(kind, 1), change)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{name_of(kind, 1)} .*{reason}"):
        treeckpt.open(actor)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (name_of("model", 1), "was written by rank 0"),
        (name_of("model", 2), "is not one of 2 ranks"),
        (name_of("model", 0, 4), "differ in their world size"),
        (name_of("optim", 1), "was written by rank 0"),
    ],
)
def test_a_file_under_another_name_is_refused(target, reason, actor):
    shutil.copy(actor / name_of("model", 0), actor / target)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{target} .*{reason}"):
        treeckpt.open(actor)


def test_what_opened_before_keeps_its_tree_and_names_the_format(actor):
    save_file({"w": torch.ones(1)}, actor / "huggingface/model.safetensors")
    assert treeckpt.open(actor).format == "verl" and list(treeckpt.open(actor / "huggingface")) == ["w"]
    shutil.copy(actor / "huggingface/model.safetensors", actor)
    for path, format in ((actor, "safetensors"), (actor / name_of("model", 1), "torch")):
        assert treeckpt.open(path).format == format and 'format="verl"' in repr(treeckpt.open(path))
        assert_same(dict(treeckpt.restore(None, treeckpt.open(path, format="verl"), at="model")), WEIGHTS)


def test_one_rank_file_is_verified_by_itself(tmp_path):
    assert treeckpt.verify(shutil.copy(ACTOR / name_of("model", 1), tmp_path)).ok


def test_a_step_with_two_models_asks_for_one(tmp_path):
    for role in ("actor", "critic"):
        shutil.copytree(ACTOR, tmp_path / role)
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=r"Name one: .*actor, .*critic"):
        treeckpt.open(tmp_path)


def test_a_world_size_past_the_limit_is_refused(actor):
    (actor / "fsdp_config.json").write_text(json.dumps({"world_size": 2**20 + 1}))
    with pytest.raises(treeckpt.CorruptCheckpointError, match="its world_size is 1048577"):
        treeckpt.open(actor)


def renamed(folder, kind, pattern, first=0):
    files = [folder / pattern.format(first + rank) for rank in range(2)]
    for rank, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        shutil.copy(ACTOR / name_of(kind, rank), file)
    return files


@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("{}.pt", 0),
        ("rank{}.pt", 0),
        ("step100_rank_{:03d}_v1.pth", 0),
        ("gpt2_{}_step7.bin", 0),
        ("shard-{}-of-2.pt", 0),
        ("shard-{}-of-2.pt", 1),
        ("model-{:05d}-of-00002.bin", 1),
        ("last.pth.rank{}", 0),
    ],
)
def test_any_numbered_files_of_dtensors_open_and_need_every_rank(pattern, first, tmp_path):
    files = renamed(tmp_path, "model", pattern, first)
    assert treeckpt.open(tmp_path).format == "verl" and treeckpt.verify(tmp_path).ok
    assert_same(dict(treeckpt.restore(None, tmp_path)), WEIGHTS)
    for file in files if first == 0 else ():
        spare = file.rename(tmp_path / "spare")
        with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{file.name} is missing"):
            treeckpt.open(tmp_path)
        spare.rename(file)


def test_several_series_each_get_a_key_and_a_pattern_picks_one(tmp_path):
    for kind in ("model", "optim", "extra_state"):
        renamed(tmp_path, kind, kind + "_rank{}.pt")
    tree = treeckpt.restore(None, tmp_path)
    assert_same(dict(tree["model"]), WEIGHTS)
    assert_moments(tree["optim"]["state"])
    assert tree["extra_state"]["lr_scheduler"]["last_epoch"] == 3 and list(tree["extra_state"]["rng"]["cpu"]) == [0, 1]
    renamed(tmp_path, "model", "node{}/weights.pt")
    for pattern in ("model_rank{rank}.pt", "node{rank}/weights.pt"):
        for format in (None, "verl"):
            assert_same(dict(treeckpt.restore(None, treeckpt.open(tmp_path / pattern, format=format))), WEIGHTS)


def test_merged_weights_beside_the_files_keep_the_folder(tmp_path):
    renamed(tmp_path, "model", "rank{}.pt")
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(treeckpt.open(tmp_path)) == ["w"] and 'format="verl"' in repr(treeckpt.open(tmp_path))
    assert list(treeckpt.open(tmp_path, format="verl")) == list(treeckpt.open(ACTOR)["model"])


def test_numbered_files_without_dtensors_are_no_checkpoint(tmp_path):
    for epoch in range(2):
        torch.save({"w": torch.ones(1)}, tmp_path / f"epoch{epoch}.pt")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="Name the file that you mean"):
        treeckpt.open(tmp_path)
