"""Times whole models and a training step on our kernels, beside torch's dense ones.

    python benchmarks/models.py [generate] [decode] [train]

`generate` runs on the CPU, and downloads its model. The other two need a GPU.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import blockquant as bq
from blockquant.checkpoints import convert

try:
    import torch
    import transformers

    import blockquant.torch as bt
except ImportError:
    print("The benchmark of models is skipped: it needs torch and transformers")
    sys.exit()

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PROMPT, NEW_TOKENS, CACHE = 16, 48, 256


def generate(options: argparse.Namespace) -> None:
    """Greedy decoding by `generate`, with the three models taking turns."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {name: load(options.model, dtype=name) for name in ("float32", "bfloat16")}
    with tempfile.TemporaryDirectory() as folder:
        convert(options.model, Path(folder, "q"))
        size = sum(file.stat().st_size for file in Path(folder, "q").glob("*.safetensors"))
        models["NVFP4"] = bt.load(Path(folder, "q"))
    prompt = torch.arange(100, 100 + PROMPT)[None]
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(options.rounds):
        for name, model in models.items():
            start = time.perf_counter()
            model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
            seconds[name].append(time.perf_counter() - start)
    print(f"\n{options.model}, {torch.get_num_threads()} threads; the file has {size / 1e6:.1f} MB")
    print("\n| | Tokens a second | Weights in memory, MB |\n|---|--:|--:|")
    for name, model in models.items():
        rate = NEW_TOKENS / min(seconds[name])
        print(f"| {name} | {rate:.1f} | {model.get_memory_footprint() / 1e6:.1f} |")


def replayed_milliseconds(step: Callable[[], Any]) -> float:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))


def random_llama(layers: int) -> Any:
    config = transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()  # type: ignore[untyped-decorator]
def tokens_a_second(model: Any, batch: int, compiles: bool) -> float:
    run = torch.compile(model, fullgraph=True, dynamic=False) if compiles else model
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE)
    tokens = torch.randint(model.config.vocab_size, (batch, PROMPT), device="cuda")
    model(tokens, past_key_values=cache)
    last = tokens[:, -1:].contiguous()

    def step() -> None:
        last.copy_(run(last, past_key_values=cache).logits.argmax(-1))

    return 1e3 * batch / replayed_milliseconds(step)


def decode(options: argparse.Namespace) -> None:
    """A captured step of a random model with a static cache, before and after `quantize_model`."""
    model = random_llama(options.layers)
    dense = [tokens_a_second(model, batch, options.compile) for batch in (1, 16)]
    bt.quantize_model(model, "nvfp4")
    print(f"\n| Tokens a second, {options.layers} layers | bfloat16 | NVFP4 | Ratio |")
    print("|---|--:|--:|--:|")
    for batch, theirs in zip((1, 16), dense, strict=True):
        ours = tokens_a_second(model, batch, options.compile)
        print(f"| Batch {batch} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} |", flush=True)


def train(options: argparse.Namespace) -> None:
    """The forward pass and both gradients of a 4096 to 14336 layer, on 8192 tokens."""
    x = torch.randn(8192, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn(8192, 14336, device="cuda", dtype=torch.bfloat16)
    print("\n| A training step | ms | Saved activations, MB |\n|---|--:|--:|")
    for name in ("bfloat16", "nvfp4", "mxfp8"):
        layer = torch.nn.Linear(4096, 14336, bias=False, device="cuda", dtype=torch.bfloat16)
        if name != "bfloat16":
            bt.quantize_model(layer, name, training=True)
        saved: list[Any] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            layer(x)
        size = sum(t.nbytes for t in saved if t.data_ptr() != layer.weight.data_ptr())
        saved.clear()
        time.sleep(0.5)  # Each starts from a like power state.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
        for event in events:
            torch.autograd.grad(layer(x), (x, layer.weight), dy)
            event.record()
        torch.cuda.synchronize()
        elapsed = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
        print(f"| {name} | {elapsed:.2f} | {size / 1e6:.1f} |", flush=True)


SECTIONS = {"generate": generate, "decode": decode, "train": train}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, help="for both torch and blockquant")
    parser.add_argument("--layers", type=int, default=32, help="of the model that `decode` times")
    parser.add_argument("--compile", action="store_true", help="compile that model first")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    if options.threads:
        torch.set_num_threads(options.threads)
        bq.set_threads(options.threads)
    torch.manual_seed(0)
    for name in options.sections or SECTIONS:
        if name == "generate" or torch.cuda.is_available():
            SECTIONS[name](options)
        else:
            print(f"There is no GPU to time `{name}` on.")


if __name__ == "__main__":
    main()
