import torch

import treeckpt

model = torch.nn.Linear(8, 2)
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "rng": treeckpt.RNG(), "step": 100}

treeckpt.save(state, "runs/a/100", overwrite=True)  # In one process, or on every rank of a torchrun job.
state = treeckpt.restore(state, "runs/a/100")  # Under any other wrappers, mesh or world size.

checkpoint = treeckpt.open("runs/a/100")  # Lazy, and it renders in a notebook.
print(checkpoint["model.weight"][:1])  # Reads only the chunks that it needs.
