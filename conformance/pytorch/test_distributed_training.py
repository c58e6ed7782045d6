"""DDP and FSDP2, as two gloo processes on loopback. Each runs this file as a script."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from support.paths import run_python

torch = pytest.importorskip("torch")

import blockquant.torch as bt  # noqa: E402
from support.training import batch, network, train  # noqa: E402

dist = torch.distributed

STEPS = 3


def fresh():
    return bt.quantize_model(network(), "nvfp4", training=True)


def run_rank(rank, folder):
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = fresh()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        return model

    def whole_state(model):
        return states.get_model_state_dict(model, options=whole)

    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 120))
    whole, steps = states.StateDictOptions(full_state_dict=True), range(rank, 2 * STEPS, 2)
    replicated, fully, stopped, resumed = fresh(), sharded(), sharded(), sharded()
    train(torch.nn.parallel.DistributedDataParallel(replicated), steps)
    train(fully, steps)
    train(stopped, steps[:1])
    states.set_model_state_dict(resumed, whole_state(stopped), options=whole)
    train(resumed, steps[1:])
    results = [replicated.state_dict(), whole_state(fully), whole_state(resumed)]
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_give_the_bits_of_their_mean_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda rank: run_python(__file__, rank, tmp_path), range(2)):
            assert result.returncode == 0, result.stderr

    models = fresh(), fresh()
    optimizers = [torch.optim.SGD(model.parameters(), lr=4.0) for model in models]
    for step in range(STEPS):
        for rank, model in enumerate(models):
            x = batch(2 * step + rank)
            (model(x) - x).square().mean().backward()
        for first, second in zip(*(model.parameters() for model in models), strict=True):
            first.grad = second.grad = (first.grad + second.grad) / 2
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for rank in range(2):
        for state in torch.load(tmp_path / f"{rank}.pt"):
            torch.testing.assert_close(state, models[0].state_dict(), rtol=0, atol=0)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
