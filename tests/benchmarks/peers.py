"""Each tool as a durable save of a flat dict, and a restore into existing tensors."""

import os
import pathlib
from concurrent.futures import ThreadPoolExecutor

import torch

import treeckpt

FILE_BYTES = 16 << 20


def each_file(folder, action):
    """Call `action` with a descriptor of the folder, and of each file and folder in it."""
    for path in [*pathlib.Path(folder).rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def evict(folder):
    each_file(folder, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))


def fill(target, source):
    for name, tensor in target.items():
        tensor.copy_(source[name])


class Raw:
    """The limit: the same bytes as files of 16 MiB, with no names, checks or commit."""

    def files(self, tree):
        files, room = [], 0
        for tensor in tree.values():
            data = tensor.reshape(-1).view(torch.uint8)
            while len(data):
                if not room:
                    files.append([])
                    room = FILE_BYTES
                files[-1].append(data[:room])
                data, room = data[room:], max(0, room - len(data))
        return files

    def each(self, action, tree, folder):
        files = self.files(tree)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(action, (folder / str(number) for number in range(len(files))), files))

    def save(self, tree, folder):
        def write(path, parts):
            with open(path, "wb") as file:
                file.writelines(part.cpu().numpy() for part in parts)
                file.flush()
                os.fsync(file.fileno())

        folder.mkdir()
        self.each(write, tree, folder)

    def restore(self, tree, folder):
        def read(path, parts):
            with open(path, "rb", buffering=0) as file:
                for part in parts:
                    host = part if part.is_cpu else torch.empty_like(part, device="cpu")
                    file.readinto(host.numpy())
                    part.copy_(host)

        self.each(read, tree, folder)


class Treeckpt:
    def save(self, tree, folder):
        treeckpt.save(tree, folder)

    def restore(self, tree, folder):
        treeckpt.restore(tree, folder, inplace=True)


class TorchSave:
    def save(self, tree, folder):
        folder.mkdir()
        torch.save(tree, folder / "state.pt")
        each_file(folder, os.fsync)

    def restore(self, tree, folder):
        fill(tree, torch.load(folder / "state.pt", mmap=True, map_location="cpu"))


class Safetensors:
    def save(self, tree, folder):
        from safetensors.torch import save_file

        folder.mkdir()
        save_file(tree, folder / "state.safetensors")
        each_file(folder, os.fsync)

    def restore(self, tree, folder):
        from safetensors.torch import load_file

        fill(tree, load_file(folder / "state.safetensors"))


class DCP:
    """It syncs its files by default."""

    def save(self, tree, folder):
        import torch.distributed.checkpoint as dcp

        dcp.save(tree, checkpoint_id=folder)

    def restore(self, tree, folder):
        import torch.distributed.checkpoint as dcp

        dcp.load(tree, checkpoint_id=folder)


def checkpointing_manager(*, is_async):
    from torch_checkpointing import CheckpointManager, config
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    saver = config.AsyncCheckpointSaverConfig() if is_async else config.SyncCheckpointSaverConfig()
    storage = LocalFileSystemStorageConfig(use_direct_io=False)  # Its direct I/O fails on ext4.
    return CheckpointManager(CheckpointManager.Config(save=saver, storage_config=storage))


class TorchCheckpointing:
    def __init__(self):
        self.manager = checkpointing_manager(is_async=False)

    def save(self, tree, folder):
        self.manager.save(str(folder), {"state": tree})
        each_file(folder, os.fsync)

    def restore(self, tree, folder):
        self.manager.load(str(folder), into={"state": tree})


class Orbax:
    def __init__(self):
        import orbax.checkpoint

        self.checkpointer = orbax.checkpoint.PyTreeCheckpointer()

    def save(self, tree, folder):
        self.checkpointer.save(folder, {name: tensor.cpu().numpy() for name, tensor in tree.items()})
        each_file(folder, os.fsync)

    def restore(self, tree, folder):
        fill(tree, {name: torch.from_numpy(array) for name, array in self.checkpointer.restore(folder).items()})


TOOLS = {
    "raw files": Raw,
    "treeckpt": Treeckpt,
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "DCP": DCP,
    "torch_checkpointing": TorchCheckpointing,
    "Orbax": Orbax,
}
