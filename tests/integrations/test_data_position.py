"""The example of a data position that survives a new world size."""

import itertools
import runpy

import torch

import treeckpt
from tests.torchrun import ROOT, torchrun

SCRIPT = "examples/data_position.py"
EXAMPLE = runpy.run_path(str(ROOT / SCRIPT))


def shuffled(epoch):
    return torch.randperm(1000, generator=torch.Generator().manual_seed(epoch))


def test_a_run_on_two_ranks_and_then_three_sees_each_sample_once(tmp_path):
    with torchrun(2, SCRIPT, tmp_path, "--steps=7") as job:
        assert "350 samples have had 1 visits" in job.finish()
    with torchrun(3, SCRIPT, tmp_path, "--steps=20") as job:
        assert "from sample 350 on 3 ranks" in job.finish()
    saved = treeckpt.restore(None, tmp_path)
    assert saved["visits"].tolist() == [1] * 1000

    model, dataset = EXAMPLE["make_model"](), EXAMPLE["make_dataset"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in shuffled(0).split(50):
        _, inputs, targets = dataset[batch]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(dict(saved["model"]), dict(model.state_dict()))


def test_the_ranks_share_each_batch_from_any_position_and_across_epochs():
    sequence = torch.cat([shuffled(epoch) for epoch in range(3)]).tolist()
    for seen, size in itertools.product([0, 930, 1000, 1975], [1, 3, 7]):
        ranks = [EXAMPLE["own_batches"](seen, rank, size) for rank in range(size)]
        for start in range(seen, seen + 200, 50):
            assert sorted(index for batches in ranks for index in next(batches)) == sorted(sequence[start : start + 50])
