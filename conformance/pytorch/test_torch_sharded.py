"""Row-sharded quantization, as two gloo processes on loopback. Each runs this file as a script."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

import blockquant_spec as spec
from support.paths import run_python

torch = pytest.importorskip("torch")

import blockquant.torch as bt  # noqa: E402
from support.torch_results import assert_same, host, randn  # noqa: E402

dist = torch.distributed

PAIR = ("row", "transpose")
RANDOM = {"rounding": "stochastic", "seed": 5, "offset": 2}
TRAINING = {"direction": PAIR, "hadamard": "transpose", **RANDOM}
WEIGHTS = [2.0 ** (n * 7 % 11) for n in range(48)]
SEARCH = {"direction": PAIR, "importance": (WEIGHTS[:32], WEIGHTS)}

# The whole tensor's shape, where its first axis is cut, the recipe and the options.
CASES = {
    "any cut": ((37, 70), 5, "nvfp4", RANDOM),
    "training": ((80, 48), 48, "nvfp4", TRAINING | {"scale_layout": "128x4"}),
    "two transforms": ((64, 48), 16, "nvfp4", {"direction": ("col", "row"), "hadamard": ["row"]}),
    "own signs": ((64, 48), 32, "nvfp4", TRAINING | {"hadamard": PAIR, "hadamard_signs": 77}),
    "one amax given": ((64, 48), 32, "nvfp4", TRAINING | {"amax": (100.0, None)}),
    "factor given": ((9, 48), 4, "nvfp4:nvfuser", {"encode_scale": 3.0}),
    "computed factor": ((9, 48), 4, "nvfp4:compressed-tensors", {}),
    "tiles and a tail": ((43, 40), 32, "nvfp4_2d", {"direction": PAIR}),
    "float tiles": ((200, 140), 128, "fp8_128x128", {"direction": ("col", "transpose")}),
    "mn_major": ((11, 300), 5, "fp8_1x128", {"scale_layout": "mn_major"}),
    "six bits": ((71, 35), 64, "mxfp6_e2m3", {"direction": ("col", "transpose"), **RANDOM}),
    "origin": ((64, 32), 32, "mxfp4", {"direction": PAIR, "origin": (96, 32), **RANDOM}),
    "three axes": ((6, 8, 32), 2, "nvfp4", TRAINING),
    "empty first": ((32, 32), 0, "nvfp4", TRAINING),
    "empty last": ((21, 32), 21, "nvfp4", {"direction": PAIR, **RANDOM}),
    "known rows": ((48, 32), 16, "nvfp4", TRAINING),
    "compiled": ((48, 32), 16, "nvfp4", TRAINING),
    "per row": ((37, 70), 5, "nvfp4_per_row:4over6", {"scale_layout": "128x4"}),
    "per row, empty first": ((9, 32), 0, "nvfp4_per_row", RANDOM),
    "four over six": ((43, 40), 32, "nvfp4_2d:4over6", {"direction": PAIR}),
    "importance": ((48, 32), 16, "nvfp4:search", SEARCH),
    "importance, empty last": (
        (48, 9),
        48,
        "mxfp4:search",
        {"direction": "col", "importance": WEIGHTS},
    ),
    "compiled importance": ((48, 32), 16, "nvfp4:search", SEARCH),
}

# Each rank's shape, the recipe, the options, and what both ranks must be told.
REFUSALS = {
    "column block": ([(48, 8), (16, 8)], "mxfp8", {"direction": "col"}, "starts at row 48"),
    "tile": ([(64, 8), (64, 8)], "fp8_128x128", {}, "expected a multiple of 128"),
    "hadamard tail": ([(16, 8), (9, 8)], "nvfp4", TRAINING, "multiple of 16 rows; got 25"),
    "widths": ([(4, 32), (4, 48)], "nvfp4", {}, "differ only in the first axis"),
    "one axis": ([(4, 32), (32,)], "nvfp4", {}, "rank 1's shard has shape (32,)"),
    "counts": ([(4, 32), (4, 32)], "nvfp4", {"shard_rows": [8]}, "expected 2 entries"),
    "per column": ([(16, 8)] * 2, "nvfp4_per_row", {"direction": PAIR}, "crosses the shards"),
    "own importance": ([(48, 32)] * 2, "nvfp4:search", SEARCH, "shape (48,); expected (96,)"),
    "one rank's weight": (
        [(16, 8)] * 2,
        "nvfp4:search",
        {"direction": "col", "importance": [1] * 31 + [-1]},
        "importance[31] is -1",
    ),
}


def whole_tensor(shape):
    """The largest value is in the last row, so rank 0 can learn of it only from rank 1."""
    x = randn(*shape)
    x.view(-1)[-1] = 300
    return x


def run_rank(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 120))
    found = {}
    for name, (shapes, recipe, options, _) in REFUSALS.items():
        found[name] = refusal(bt.quantize_sharded, randn(*shapes[rank]), recipe, **options)
    found["own amax"] = refusal(bt.gather, bt.quantize(randn(4, 32, seed=rank), "nvfp4"))

    for name, (shape, cut, recipe, options) in CASES.items():
        shard = whole_tensor(shape).tensor_split([cut])[rank]
        run = partial(bt.quantize_sharded, recipe=recipe, **options)
        if name.startswith(("known rows", "compiled")):
            run = partial(run, shard_rows=[cut, shape[0] - cut])
        if name.startswith("compiled"):
            run = torch.compile(run, fullgraph=True, backend="aot_eager")
        own = run(shard)
        found[name] = tuple(map(bt.gather, own)) if isinstance(own, tuple) else bt.gather(own)

    alone = [dist.new_group([member]) for member in (0, 1)][rank]
    own = bt.quantize_sharded(randn(5, 32, seed=rank), "nvfp4", group=alone, **RANDOM)
    found["alone"] = bt.gather(own, group=alone)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except ValueError as error:
        return str(error)
    return "no error"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of the two processes found."""
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        results = list(pool.map(lambda rank: run_python(__file__, rank, folder), (0, 1)))
    assert [result.returncode for result in results] == [0, 0], [
        result.stderr for result in results
    ]
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


def test_gathered_bytes_equal_those_of_one_process(ranks):
    for name, (shape, _, recipe, options) in CASES.items():
        want = spec.quantize(host(whole_tensor(shape)), recipe, **options)
        for found in ranks:
            assert_same(found[name], want)


def test_a_subgroup_hears_nothing_of_other_ranks(ranks):
    for rank, found in enumerate(ranks):
        assert_same(found["alone"], spec.quantize(host(randn(5, 32, seed=rank)), "nvfp4", **RANDOM))


def test_every_rank_gets_the_same_refusal(ranks):
    for found in ranks:
        for name, (*_, message) in REFUSALS.items():
            assert message in found[name], name
        assert "tensor_scale=" in found["own amax"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
