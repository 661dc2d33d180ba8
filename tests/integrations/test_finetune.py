"""examples/finetune.py under the real torchrun, against the same training on one process without treeckpt."""

import re
import string

import torch
import transformers

from tests.integrations.trainers import Causal, llama, weights
from tests.torchrun import torchrun

STEPS = 8


def trained_alone(base, tokens):
    model = Causal.from_pretrained(base).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(1, STEPS + 1):
        starts = torch.randint(len(tokens) - 32, (6,), generator=torch.Generator().manual_seed(step))
        batch = torch.tensor([tokens[start : start + 32] for start in starts])
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return weights(model)


def test_a_killed_job_resumes_on_other_ranks_and_ends_in_a_folder_for_from_pretrained(tmp_path):
    base, text = tmp_path / "base", tmp_path / "text.txt"
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    tokenizer.save_pretrained(base)
    llama(0, dropout=0).save_pretrained(base)
    text.write_text(" ".join("thequickbrownfoxjumpsoverthelazydog" * 3))
    command = "examples/finetune.py", tmp_path, f"--model={base}", f"--text={text}", f"--steps={STEPS}", "--every=2"

    with torchrun(2, *command, "--kill-at=6") as job:
        assert job.agent.wait(280) != 0 and "Step 6" in job.output and "Step 7" not in job.output, job.output[-3000:]
    with torchrun(3, *command) as job:
        assert re.search("Resuming after step [46]", job.finish(280))

    expected = trained_alone(base, tokenizer(text.read_text())["input_ids"])
    # A step moves a weight by up to 1e-4, so a lost step or a lost optimizer would show.
    torch.testing.assert_close(weights(Causal.from_pretrained(tmp_path / "model")), expected, atol=2e-6, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").get_vocab() == tokenizer.get_vocab()
