"""Trains a small transformer twice, in bfloat16 and in NVFP4, and plots both losses.

Needs torch and matplotlib. The text is Python's own language reference, from the standard library.
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import blockquant.torch as bt

WIDTH, HEADS, LAYERS, CONTEXT, BATCH, CHARACTERS = 64, 4, 2, 32, 32, 128


linear = partial(nn.Linear, bias=False)


class Block(nn.Module):
    """Works on [tokens, WIDTH]."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), linear(WIDTH, 3 * WIDTH))
        self.mix = linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), linear(WIDTH, 4 * WIDTH), nn.GELU(), linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(-1, CONTEXT, 3, HEADS, WIDTH // HEADS).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Model(nn.Module):
    """Embeddings, attention and the head are not quantized."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        blocks = [Block() for _ in range(LAYERS)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, CHARACTERS)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next character."""
        x = self.characters(windows[:, :-1]) + self.positions
        return F.cross_entropy(self.head(self.layers(x.flatten(0, 1))), windows[:, 1:].flatten())


def train(text: Tensor, steps: int, nvfp4: bool) -> tuple[list[float], float]:
    """Each step's loss, and the final loss on the last tenth of the text, which is held out."""
    torch.manual_seed(0)  # both runs get the same weights and batches
    model = Model().to(text.device)
    if nvfp4:
        bt.quantize_model(model, "nvfp4", exclude=["head"], training=True)
    autocast = torch.autocast(text.device.type, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    seen, held_out = text.tensor_split([len(text) * 9 // 10])
    windows = seen.unfold(0, CONTEXT + 1, 1)
    losses = []
    for index in range(steps):
        decay = (1 + math.cos(math.pi * index / steps)) / 2
        optimizer.param_groups[0]["lr"] = 1e-2 * min((index + 1) / 20, decay)
        with autocast:
            loss = model(windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad(), autocast:
        return losses, model(held_out.unfold(0, CONTEXT + 1, CONTEXT)).item()


def plot(runs: dict[str, tuple[list[float], float]], path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for name, (losses, held_out) in runs.items():
        top.plot(losses, linewidth=1, alpha=0.8, label=f"{name} (held-out loss {held_out:.3f})")
    top.set(title="A character-level transformer", ylabel="Training loss, nats per character")
    top.legend()
    gaps = [ours - plain for ours, plain in zip(runs["NVFP4"][0], runs["bf16"][0], strict=True)]
    bottom.plot(gaps, linewidth=1, color="dimgray")
    bottom.axhline(0, linewidth=0.8, color="black")
    bottom.set(xlabel="Step", ylabel="NVFP4 less bf16")
    for axes in (top, bottom):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--plot", type=Path, default=Path("train_nvfp4.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; expected 1 or more")
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        parser.error(
            f"--plot is {options.plot}; expected a .png, .svg or .pdf in a folder that exists"
        )

    words = " ".join(dict.fromkeys(topics.values())).split()
    text = torch.tensor(list(" ".join(words).encode("ascii", "ignore")), device=options.device)
    runs = {}
    for name in ("bf16", "NVFP4"):
        start = time.perf_counter()
        runs[name] = losses, held_out = train(text, options.steps, nvfp4=name == "NVFP4")
        seconds = time.perf_counter() - start
        print(f"{name}: loss {losses[0]:.3f} at first, {held_out:.3f} held out ({seconds:.0f} s)")
    plot(runs, options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
