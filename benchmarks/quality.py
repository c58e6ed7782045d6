"""Make the tables of docs/choosing-a-format.md: convert a model in each way, and evaluate it.

The calibration text is the start of each topic of Python's own help. The scored text is a licence,
so the two have neither subject nor style in common.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import blockquant as bq
from blockquant.checkpoints import convert
from blockquant.quality import evaluate

TOPIC_CHARACTERS = 400

# Each row's options for `convert`. A true `calibrate` stands for the calibration text.
ROWS: dict[str, dict[str, Any]] = {
    "nvfp4": {"recipe": "nvfp4"},
    "nvfp4-calibrated": {"recipe": "nvfp4:search", "calibrate": True},
    "mxfp4": {"recipe": "mxfp4"},
    "mxfp4-ocp": {"recipe": "mxfp4:ocp"},
    "mxfp4-calibrated": {"recipe": "mxfp4:search", "calibrate": True},
    "nvfp4-search": {"recipe": "nvfp4:search"},
    "mxfp4-search": {"recipe": "mxfp4:search"},
    "nvfp4-mixed": {"recipe": "nvfp4:search", "calibrate": True, "rules": {"down_proj": "mxfp8"}},
    "nvfp4-static": {"recipe": "nvfp4:search", "calibrate": True, "activations": "static"},
    "int4": {"recipe": "int4_g64"},
    "int4-calibrated": {"recipe": "int4_g64:search", "calibrate": True},
    "mxfp6": {"recipe": "mxfp6_e2m3"},
    "mxfp8": {"recipe": "mxfp8"},
    "fp8": {"recipe": "fp8"},
}
# The most that a row's KL may be, as a share of another's.
TARGETS = {"nvfp4-calibrated": ("nvfp4", 0.6), "mxfp4-calibrated": ("mxfp4", 0.9)}


def gaussian_snr(recipe: str) -> float:
    x = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    error = bq.dequantize(bq.quantize(x, recipe), "float32") - x
    return float(10 * np.log10(np.square(x, dtype="f8").sum() / np.square(error, dtype="f8").sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", default="/usr/share/common-licenses/GFDL-1.3")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()

    for name in ("nvfp4", "mxfp4"):
        plain, searched = gaussian_snr(name), gaussian_snr(f"{name}:search")
        print(f"SNR on Gaussian weights: {name} {plain:.2f} dB, with search {searched:.2f} dB")
    print("| Row | MB | KL | Perplexity | Source's | Same top token | Target |")
    print("|---|--:|--:|--:|--:|--:|---|")
    kl = {}
    with tempfile.TemporaryDirectory() as folder:
        text, converted = Path(folder, "calibration.txt"), Path(folder, "model")
        text.write_text("\n\n".join(x[:TOPIC_CHARACTERS] for x in topics.values()), "utf-8")
        for name in args.rows:
            options = ROWS[name]
            if options.get("calibrate"):
                options = options | {"calibrate": text, "max_tokens": args.calibration_tokens}
            convert(args.model, converted, **options)
            result = evaluate(args.model, converted, text=args.text, max_tokens=args.max_tokens)
            shutil.rmtree(converted)
            kl[name], (base, most) = result.kl, TARGETS.get(name, ("", 0))
            cells = [
                name,
                f"{result.nbytes / 1e6:.1f}",
                f"{result.kl:.4f} ± {result.kl_error:.4f}",
                f"{result.perplexity:.2f}",
                f"{result.source_perplexity:.2f}",
                f"{result.top1_agreement:.1%}",
                f"{result.kl / kl[base]:.2f} of {base}; at most {most}" if base in kl else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
