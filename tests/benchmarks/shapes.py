"""The trees that benchmarks save."""

import torch

WIDTH, LAYERS, VOCABULARY, CONTEXT = 768, 12, 50257, 1024


def gpt2_shapes(scale=1.0):
    """The shapes of GPT-2's parameters. `scale` multiplies their bytes."""
    rows, layers = (VOCABULARY, CONTEXT), max(1, round(LAYERS * scale))
    shapes = {name: (max(1, int(count * scale)), WIDTH) for name, count in zip(("wte", "wpe"), rows, strict=True)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    linear = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (inputs, outputs) in linear.items():
            shapes[f"h.{layer}.{name}.weight"] = (inputs * WIDTH, outputs * WIDTH)
            shapes[f"h.{layer}.{name}.bias"] = (outputs * WIDTH,)
        shapes |= {f"h.{layer}.ln_{norm}.{name}": (WIDTH,) for norm in (1, 2) for name in ("weight", "bias")}
    return shapes | {"ln_f.weight": (WIDTH,), "ln_f.bias": (WIDTH,)}


def gpt2_adamw(scale=1.0):
    """GPT-2 and its AdamW state as a flat dict of random tensors: 592 leaves and 1.49 GB at a scale of 1."""
    generator, tree = torch.Generator().manual_seed(0), {}
    for name, shape in gpt2_shapes(scale).items():
        for path in (f"model.{name}", f"optimizer.state.{name}.exp_avg", f"optimizer.state.{name}.exp_avg_sq"):
            tree[path] = torch.rand(shape, generator=generator)
        tree[f"optimizer.state.{name}.step"] = torch.tensor(100.0)
    return tree


def gpt2_state(scale=1.0, device="cpu"):
    """The same tensors in a module and an AdamW. This returns those two, and the flat dict."""
    tensors = {name: tensor.to(device) if tensor.ndim else tensor for name, tensor in gpt2_adamw(scale).items()}
    model, slots = torch.nn.Module(), {}
    for name in gpt2_shapes(scale):
        *route, last = name.split(".")
        module = model
        for child in route:
            if not hasattr(module, child):
                module.add_module(child, torch.nn.Module())
            module = getattr(module, child)
        setattr(module, last, parameter := torch.nn.Parameter(tensors[f"model.{name}"]))
        slots[parameter] = {
            slot: tensors[f"optimizer.state.{name}.{slot}"] for slot in ("step", "exp_avg", "exp_avg_sq")
        }
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.state.update(slots)
    return {"model": model, "optimizer": optimizer}, tensors


def llama(scale=1.0):
    """A few large tensors, in the shapes of a Llama of width 2,048: 47 leaves and 1.48 GB at a scale of 1."""
    width, hidden, keys = 2048, 8192, 512
    block = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width), "up": (hidden, width)}
    block |= {"gate": (hidden, width), "down": (width, hidden), "norm1": (width,), "norm2": (width,)}
    layers = range(max(1, round(5 * scale)))
    shapes = {f"layers.{layer}.{name}.weight": shape for layer in layers for name, shape in block.items()}
    shapes |= {"embed.weight": (max(1, int(32000 * scale)), width), "norm.weight": (width,)}
    return {name: torch.rand(shape) for name, shape in shapes.items()}
