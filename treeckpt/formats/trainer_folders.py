"""Reads the folders of Hugging Face's Trainer, and those of Accelerate's `save_state`, as one tree each.

Both have a file or a folder for each object. The other readers open those, and this one finds and names them.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from treeckpt.formats import dcp, torch_file, weights, zero
from treeckpt.formats.files import Reading, damaged, parsing, unsupported
from treeckpt.store.audit import audit
from treeckpt.store.commit import attempts_in, read_manifest
from treeckpt.store.manifest import MANIFEST
from treeckpt.store.reader import Reader
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.memory import NumpyArray
from treeckpt.tree.notes import Notes, merged, notes_at, notes_below
from treeckpt.tree.paths import ByRank

STATE_FILE = "trainer_state.json"
LOG_HISTORY = "log_history"
"""In a native checkpoint of a Trainer, the key of its log as JSON text. A leaf for each number would slow the save."""

_FSDP_MODEL = "pytorch_model_fsdp"
_FSDP_RANK_FILE = re.compile(rf"({_FSDP_MODEL}|optimizer)(_\d+)?_rank\d+\.bin|rank\d+-of-\d+-optimizer\.pt")
_FIRST_RANK_FILES = f"{_FSDP_MODEL}_rank0.bin", "optimizer_rank0.bin"
_GUESSED = 8  # How far numbered files are looked for where a folder cannot be listed.
# What each tool calls the states of Python's, NumPy's and torch's generators, and that of a device.
_TRAINER_GENERATORS = "python", "numpy", "cpu", "{}"
_ACCELERATE_GENERATORS = "random_state", "numpy_random_seed", "torch_manual_seed", "torch_{}_manual_seed"


def numbered(name: str, position: int) -> str:
    """Accelerate's name for one of several objects of a kind, such as `model`, `model_1` and `model_2`."""
    return f"{name}_{position}" if position else name


def read_trainer(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    if reading.kind(path) != "folder":
        return None
    if forced and reading.kind(f"{path}/{MANIFEST}"):
        return _native(reading, path)
    folder = _StateFolder(reading, path)
    if not folder.has(STATE_FILE):
        if forced and folder.has_model():
            raise damaged(f"{path}/{STATE_FILE}", "is missing: the save did not finish, or no Trainer wrote this.")
        return None
    if attempts_in(reading.names_in(path)) and not folder.has("scheduler.pt"):
        raise damaged(f"{path}/{MANIFEST}", "is missing, and the data of a TreeTrainer's checkpoint is there.")
    if not (forced or folder.has_model()):
        return None

    folder.add_model(0)
    folder.add_adapters()
    if not folder.tree:
        raise damaged(path, f"has a {STATE_FILE}, and no weights.")
    folder.add_optimizer(0)
    folder.add_file("scheduler", "scheduler.pt")
    folder.add_file("scaler", "scaler.pt")
    state = reading.file(f"{path}/{STATE_FILE}")
    with parsing(state.path, "the state of a Trainer"):
        folder.tree["trainer_state"] = dict(json.loads(state.read(0, state.size)))
    ranks = folder.rank_files("rng_state_{}.pth") or list(filter(folder.has, ["rng_state.pth"]))
    folder.add_generators(ranks, _TRAINER_GENERATORS)
    return folder.checkpoint("trainer")


def read_accelerate(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    if reading.kind(path) != "folder":
        return None
    folder = _StateFolder(reading, path)
    if not (forced or folder.has("random_states_0.pkl")):
        return None
    for position in itertools.count():
        found = [
            folder.add_model(position),
            folder.add_optimizer(position),
            folder.add_file(numbered("scheduler", position), numbered("scheduler", position) + ".bin"),
            folder.add_file(numbered("custom", position), f"custom_checkpoint_{position}.pkl"),
        ]
        if not any(found):
            break
    folder.add_file("scaler", "scaler.pt")
    folder.add_loaders()
    states = folder.add_generators(folder.rank_files("random_states_{}.pkl"), _ACCELERATE_GENERATORS)
    if states:
        folder.tree["accelerator"] = {"step": states[0].get("step", 0), "num_processes": len(states)}
    return folder.checkpoint("accelerate") if folder.tree else None


def trainer_left_out(reading: Reading, path: str, opened_as: str) -> str | None:
    return "The rest of a Trainer's state" if reading.kind(f"{path}/{STATE_FILE}") else None


def accelerate_left_out(reading: Reading, path: str, opened_as: str) -> str | None:
    return "The rest of an Accelerator's state" if reading.kind(f"{path}/random_states_0.pkl") else None


def with_log_history(tree: Any) -> dict[str, Any]:
    """The whole `TrainerState` in the tree of a `TreeTrainer`'s checkpoint."""
    return dict(tree["trainer_state"]) | {LOG_HISTORY: json.loads(tree[LOG_HISTORY])}


def _native(reading: Reading, path: str) -> Checkpoint | None:
    """A `TreeTrainer`'s checkpoint has the same names already."""
    storage = reading.storage.at(path)
    checkpoint = Reader(storage, read_manifest(storage)).checkpoint()
    if LOG_HISTORY not in checkpoint or "trainer_state" not in checkpoint:
        return None
    reading.checks.append(lambda: reading.problems.extend(audit(storage).problems))
    tree = {key: part for key, part in checkpoint._stored.items() if key != LOG_HISTORY}
    return dataclasses.replace(
        checkpoint, format="trainer", _stored=tree | {"trainer_state": with_log_history(checkpoint)}
    )


class _StateFolder:
    """Collects the parts of one folder. Each method that adds a part says whether the folder has it."""

    def __init__(self, reading: Reading, path: str) -> None:
        self._reading, self._path = reading, path
        self.tree: dict[str, Any] = {}
        self._notes: list[Notes] = []
        self._world_size: int | None = None

    def checkpoint(self, format: str) -> Checkpoint:
        return Checkpoint(self._path, format, self.tree, world_size=self._world_size, _notes=merged(self._notes))

    def has(self, name: str) -> bool:
        """Whether there is such a file or folder. Over HTTP, a folder shows only by the files that are known of it."""
        reading, path = self._reading, f"{self._path}/{name}"
        return reading.kind(path) is not None or (
            name.startswith((_FSDP_MODEL, "optimizer_"))
            and "." not in name
            and reading.kind(f"{path}/.metadata") == "file"
        )

    def has_model(self) -> bool:
        others = f"{_FSDP_MODEL}.bin", f"{_FSDP_MODEL}_0", f"{_FSDP_MODEL}_rank0.bin", "latest"
        return bool(weights.usual_in(self._reading, self._path) or any(map(self.has, others)) or self._adapters())

    def add_file(self, key: str, name: str) -> bool:
        if self.has(name):
            self._reading.notes.clear()
            self.tree[key] = self._load(name)
            self._notes.append(notes_at(key, merged(self._reading.notes)))
        return key in self.tree

    def add_model(self, position: int) -> bool:
        """What FSDP or DeepSpeed saved comes before a copy for `from_pretrained`, as it has the optimizer's names."""
        reading, path, key = self._reading, self._path, numbered("model", position)
        if split := next(filter(_FSDP_RANK_FILE.fullmatch, reading.names_in(path, _FIRST_RANK_FILES)), None):
            advice = "Resume from it, and save with FULL_STATE_DICT, or with SHARDED_STATE_DICT through DCP."
            raise unsupported(f"{path}/{split}", "one of FSDP's files for each rank", advice)
        if self._add_deepspeed(position):
            return True
        if self.add_file(key, numbered(_FSDP_MODEL, position) + ".bin"):
            return True
        if self._add_dcp(key, f"{_FSDP_MODEL}_{position}", "model"):
            return True
        if position == 0:
            return self._add_weights(key, weights.usual_in(reading, path))
        names = filter(self.has, [f"model_{position}.safetensors", f"pytorch_model_{position}.bin"])
        return self._add_weights(key, next((f"{path}/{name}" for name in names), None))

    def add_adapters(self) -> None:
        """PEFT gives each adapter that is not called `default` a folder of its own."""
        for name in self._adapters():
            self._add_weights(f"adapter_{name}", weights.usual_in(self._reading, f"{self._path}/{name}"))

    def add_optimizer(self, position: int) -> bool:
        key = numbered("optimizer", position)
        return (
            self.add_file(key, f"{key}.pt")
            or self.add_file(key, f"{key}.bin")
            or self._add_dcp(key, f"optimizer_{position}", "optimizer")
        )

    def add_loaders(self) -> None:
        """Only some loaders leave a file, so their numbers have gaps."""
        guesses = (f"{numbered(kind, n)}.bin" for kind in ("sampler", "dl_state_dict") for n in range(_GUESSED))
        for name in self._reading.names_in(self._path, guesses):
            if found := re.fullmatch(r"(sampler|dl_state_dict)(_\d+)?\.bin", name):
                part = "sampler" if found[1] == "sampler" else "position"
                self.tree.setdefault("dataloader" + (found[2] or ""), {})[part] = self._load(name)

    def rank_files(self, pattern: str) -> list[str]:
        """The files that a pattern gives for the ranks, of which none may be missing before the last."""
        names = list(itertools.takewhile(self.has, map(pattern.format, itertools.count())))
        any_rank = re.compile(re.escape(pattern).replace(r"\{\}", r"\d+"))
        later = map(pattern.format, range(len(names), len(names) + _GUESSED))
        if set(filter(any_rank.fullmatch, self._reading.names_in(self._path, later))).difference(names):
            raise damaged(f"{self._path}/{pattern.format(len(names))}", "is missing, and a later rank's is there.")
        return names

    def add_generators(self, names: list[str], keys: tuple[str, ...]) -> list[Any]:
        """Add each rank's generators in the form that fills a `treeckpt.RNG`, and return what the files hold."""
        states = self._reading.each(self._load, names)
        for rank, (name, state) in enumerate(zip(names, states, strict=True)):
            with parsing(f"{self._path}/{name}", "the state of a rank's generators"):
                self.tree.setdefault("rng", ByRank())[rank] = dict(_generators(state, keys, rank))
        self._world_size = len(states) or None
        return states

    def _load(self, name: str) -> Any:
        return torch_file.load(self._reading, self._reading.file(f"{self._path}/{name}"))

    def _adapters(self) -> list[str]:
        return [name for name in self._reading.names_in(self._path) if self.has(f"{name}/adapter_config.json")]

    def _add_weights(self, key: str, file: str | None) -> bool:
        self._reading.notes.clear()
        if file is not None:
            format = "safetensors" if file.endswith((".safetensors", ".safetensors.index.json")) else "torch"
            self._add_part(key, weights.read(format, self._reading, file, True), None)
        return key in self.tree

    def _add_dcp(self, key: str, name: str, at: str) -> bool:
        if self.has(name) and self._reading.kind(f"{self._path}/{name}") != "file":
            self._reading.notes.clear()
            found = dcp.read(self._reading, f"{self._path}/{name}", True)
            if found is None or at not in found._stored:
                raise damaged(f"{self._path}/{name}", f"does not hold a DCP checkpoint of the {at}.")
            self._add_part(key, found, at)
        return key in self.tree

    def _add_deepspeed(self, position: int) -> bool:
        """Trainer leaves the name of DeepSpeed's folder in the file `latest`. Accelerate names it after the model."""
        tag = numbered("pytorch_model", position)
        is_trainers = position == 0 and not (self.has(tag) or zero.has_states(self._reading, f"{self._path}/{tag}"))
        self._reading.notes.clear()
        found = zero.read(self._reading, self._path if is_trainers else f"{self._path}/{tag}", False)
        for at, name in {"model": "model", "optimizer": "optimizer", "lr_scheduler": "scheduler"}.items():
            if found is not None and found._stored.get(at):
                self._add_part(numbered(name, position), found, at)
        return found is not None

    def _add_part(self, key: str, found: Checkpoint | None, at: str | None) -> None:
        if found is not None:
            self.tree[key] = found._stored if at is None else found._stored[at]
            self._notes.append(notes_at(key, notes_below(found._notes, at)))


def _generators(state: dict[str, Any], keys: tuple[str, ...], rank: int) -> Iterator[tuple[str, Any]]:
    python, numpy, torch, device = keys
    version, words, gauss = state[python]
    yield "python", {"version": version, "words": NumpyArray(np.array(words, np.uint32)), "gauss": gauss}
    kind, key, position, has_gauss, gauss = state[numpy]
    inner = {"key": key, "pos": position}
    yield "numpy", {"bit_generator": kind, "state": inner, "has_gauss": has_gauss, "gauss": gauss}
    yield "torch", state[torch]
    for backend in ("cuda", "xpu", "mps"):
        found = state.get(device.format(backend))
        # A distributed run saves the generators of all devices of its node, and each rank draws from its own.
        if isinstance(found, list | tuple):
            found = found[rank % len(found)] if found else None
        if found is not None:
            yield backend, found
