"""Tiny language models that can read a text. Word "wN" is token N."""

import numpy as np
import tokenizers
import transformers

from support import architectures

VOCABULARY = architectures.SIZES["vocab_size"]
START = 1


def save(name, folder, starts=False):
    """A random model of an architecture, with a tokenizer that may put START before a text."""
    architectures.save(name, folder)
    words = {f"w{n}": n for n in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if starts:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"w{START} $A w2", special_tokens=[(f"w{START}", START), ("w2", 2)]
        )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def write(path, numbers, **options):
    lines = (numbers[first : first + 10] for first in range(0, len(numbers), 10))
    path.write_text("".join(" ".join(f"w{n}" for n in line) + "\n" for line in lines), **options)
    return path


def loaded(folder, name="llama"):
    """A dense checkpoint in float32, by transformers alone."""
    model = architectures.model_class(name).from_pretrained(folder, dtype="float32")
    return model.requires_grad_(False)
