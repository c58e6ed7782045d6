"""Compares two models' predictions, in sums whose size does not depend on the text's."""

import math
from dataclasses import dataclass

import torch

# Neighbouring tokens are alike, so the sampling error takes a stretch of this many as one sample.
STRETCH = 64


@dataclass
class Score:
    """Sums over the tokens that have been predicted."""

    tokens: int = 0
    agreements: int = 0
    source_loss: float = 0.0
    loss: float = 0.0
    divergence: float = 0.0
    stretches: int = 0
    # Over stretches of n tokens whose divergences add up to d, the sums of d * d, d * n and n * n.
    _dd: float = 0.0
    _dn: float = 0.0
    _nn: float = 0.0

    def add(self, source_logits: torch.Tensor, logits: torch.Tensor, window: list[int]) -> None:
        """Score one window. Row i of the logits predicts token i + 1."""
        targets = torch.tensor(window[1:], dtype=torch.int64, device=logits.device)
        for first in range(0, len(targets), STRETCH):
            wanted = targets[first : first + STRETCH, None]
            rows = slice(first, first + len(wanted))
            log_p, log_q = (x[rows].float().log_softmax(dim=1) for x in (source_logits, logits))
            p = log_p.exp()
            # A model may rule a token out with a logit of minus infinity.
            divergence = float(torch.where(p == 0, 0, p * (log_p - log_q)).sum(dim=1).sum())
            self.agreements += int((log_p.argmax(dim=1) == log_q.argmax(dim=1)).sum())
            self.source_loss -= float(log_p.gather(1, wanted).sum())
            self.loss -= float(log_q.gather(1, wanted).sum())
            self.tokens += len(wanted)
            self.divergence += divergence
            self.stretches += 1
            self._dd += divergence * divergence
            self._dn += divergence * len(wanted)
            self._nn += len(wanted) ** 2

    @property
    def kl(self) -> float:
        return max(self.divergence / self.tokens, 0.0)

    @property
    def kl_error(self) -> float:
        """The standard error of `kl`, as of a ratio of two sums over the stretches."""
        mean = self.divergence / self.tokens
        scatter = max(self._dd - 2 * mean * self._dn + mean * mean * self._nn, 0.0)
        return math.sqrt(scatter * self.stretches / (self.stretches - 1)) / self.tokens

    @property
    def perplexities(self) -> tuple[float, float]:
        """The source's and the other model's. One that float64 cannot hold is infinite."""
        losses = torch.tensor([self.source_loss, self.loss], dtype=torch.float64)
        source, other = (losses / self.tokens).exp().tolist()
        return source, other
