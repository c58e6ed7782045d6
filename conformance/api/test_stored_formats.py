"""Version 1 of each stored format, written out. Users hold such files, so these are never edited.

The text of a program is in spec/test_program_text.py, and the kernel cache in the tests of gpu/.
"""

import base64
import json
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import blockquant as bq
import blockquant_spec as spec
from blockquant import checkpoints
from blockquant_spec.casts.recipe_text import recipe_from, recipe_text
from support import models
from support.models import command


def printed(capsys, *arguments, status=0):
    result = command(capsys, *arguments, "--json")
    assert result[0] == status, result
    return json.loads(result[1])


def assert_has(document, **types):
    """A version may gain keys."""
    assert {key: type(document.get(key, KeyError())) for key in types} == types


def test_4_bit_weights_are_read(tmp_path):
    data, scales, zeros = np.zeros((1, 2, 32, 4), "u1"), *np.zeros((2, 1, 1, 32, 1), "f4")
    data[0, :, :2] = [
        [[0x10, 0x32, 0x54, 0x76], [0xBA, 0xDC, 0xFE, 0x10]],
        [[0x98, 0, 0, 0], [0x32, 0, 0, 0]],
    ]
    scales[0, 0, :2, 0], zeros[0, 0, :2, 0] = [0.5, 2], [8, 1.5]
    header = {"format": "blockquant.int4", "version": 1, "shape": [2, 10], "group_size": 32}
    np.savez(tmp_path / "w.npz", **header, data=data, scales=scales, zeros=zeros)
    weights = bq.Int4Weights.load(tmp_path / "w.npz")
    values = [
        [-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0, 0.5],
        [17, 19, 21, 23, 25, 27, -3, -1, 1, 3],
    ]
    assert bq.dequantize_int4(weights).tolist() == values
    assert bq.matmul_int4(np.full(10, 32767, "f4"), weights).tolist() == [
        -17.5 * 32767,
        132 * 32767,
    ]


def vectors(path, first_byte):
    tensors = {
        "normal_float32.x": np.float32([[0.5, 1, -3, 6] + [0] * 12]),
        "normal_float32.data": np.uint8([[first_byte, 0x7D] + [0] * 6]),
        "normal_float32.scales": np.uint8([[0x7E]]),
        "normal_float32.tensor_scale": np.float32([6]),
    }
    metadata = {
        "format": "blockquant-vectors",
        "version": "1",
        "recipe": "nvfp4",
        "direction": "row",
        "scale_layout": "linear",
        "tensor_scale_kind": "amax",
    }
    save_file(tensors, path, metadata)
    return path


def test_vectors_are_read(capsys, tmp_path):
    report = printed(capsys, "explain", vectors(tmp_path / "v.safetensors", 0x21), "--strict")
    assert (report["recipe"], report["matches"], report["codes"]) == ("nvfp4", True, 16)


def test_the_json_of_explain(capsys, tmp_path):
    report = printed(capsys, "explain", vectors(tmp_path / "v.safetensors", 0x25), status=1)
    assert (report["version"], report["differences"]) == (1, ["unexplained"])
    assert_has(report, matches=bool, recipe=str, recipes=list, nearest=str, scale_layout=str)
    assert_has(report, codes=int, scales=int, differing_codes=int, differing_scales=int)
    assert_has(report, clusters=list, edge_cases=dict, refusals=dict, notes=list)
    assert_has(report["departures"][0], name=str, detail=str)
    block = report["reproducer"]
    assert_has(block, case=str, dtype=str, place=str, line=int, block=int, step=str, detail=str)
    assert_has(block, amax=float, tensor_amax=float, expected_scale=int, observed_scale=int)
    assert [block[key][0] for key in ("inputs", "expected_codes", "observed_codes")] == [0.5, 1, 5]


@pytest.fixture
def model(tmp_path):
    weights = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    return models.save(tmp_path / "model", {"up_proj.weight": weights})


def test_the_json_of_report(capsys, model):
    report = printed(capsys, "report", model, "--recipe=mxfp4")
    assert report["version"] == 1
    assert_has(report, model=str, device=str, threads=int, non_finite=list)
    (layer,) = report["layers"]
    assert (layer["name"], layer["shape"], layer["dtype"]) == ("up_proj.weight", [2, 32], "float32")
    for figures in (report["recipes"]["mxfp4"], layer["recipes"]["mxfp4"]):
        assert_has(figures, snr_db=float, gb_per_s=float, kernel=str, matches_spec=bool)
        assert_has(figures, input_bytes=int, output_bytes=int, checked_rows=int)


def test_the_json_of_inspect(capsys, tmp_path):
    tensors = {"a.weight_packed": np.zeros((1, 16), "u1"), "a.weight_scale": np.uint8([[0xFF]])}
    report = printed(capsys, "inspect", models.save(tmp_path / "model", tensors), status=1)
    assert (report["version"], report["formats"]) == (1, {"mxfp4": 1})
    assert_has(report, dialect=str, other_tensors=int, shards=int, nbytes=int)
    assert_has(report["findings"][0], kind=str, file=str, tensor=str, message=str)


def test_the_json_of_selftest(capsys):
    report = printed(capsys, "selftest", "--kernel=amax_portable")
    assert (report["version"], report["blockquant"]) == (1, bq.__version__)
    assert_has(report, cpu=str)
    assert "no_cuda" in report
    assert_has(report["kernels"][0], kernel=str, status=str, cases=int, detail=str)


def test_a_shards_provenance(model, tmp_path):
    checkpoints.convert(model, tmp_path / "out", recipe="mxfp4:ocp")
    with safe_open(tmp_path / "out" / "model.safetensors", "numpy") as file:
        provenance = json.loads(file.metadata()["blockquant"])
    fields = [provenance[key] for key in ("version", "blockquant", "action", "recipe")]
    assert fields == [1, bq.__version__, "quantized", "mxfp4:ocp"]


def test_a_composed_recipe_in_a_saved_graph():
    text = (
        "1;element=E2M1,block=32,scale_rule=even1,square=False,tensor_rule=None,apply=x*m,"
        "min_scale=0.0,zero_scale=keep,ties=away,zero_sign=keep,work_dtype=float32,"
        "non_finite=nan_block;mine;1"
    )
    recipe = bq.recipe("mxfp4").replace(name="mine;1", scale_rule="even1", ties="away")
    assert recipe_from(text) == recipe == recipe_from(recipe_text(recipe))
    assert recipe_from(text.replace(",non_finite=nan_block", "")) == recipe
    for changed, message in (
        (f"2{text[1:]}", "version is '2'"),
        (text.replace("ties", "tie"), "field is 'tie'"),
    ):
        with pytest.raises(ValueError, match=message):
            recipe_from(changed)


def pickled_values():
    """What the pickle below was made from."""
    x = np.linspace(-3, 6, 64, dtype=np.float32).reshape(2, 32)
    q = spec.quantize(x, "nvfp4", scale_layout="8x4", hadamard="row")
    wrong = spec.quantize(x, spec.recipe("mxfp4").replace(scale_rule="rfloor"))
    report = spec.explain(x, wrong.data, wrong.scales, "mxfp4")
    report.recipes.remove("mxfp4:search")  # It gives these bytes too, but is newer than the pickle.
    finding = checkpoints.Finding("nan_scale", "model.safetensors", "a.weight_scale", "1 is NaN")
    return {
        "Quantized": q,
        "Grouped": spec.quantize_grouped(x, "mxfp4", group_rows=[2, 0]),
        "Recipe": spec.recipe("mxfp4").replace(ties="away"),
        "ElementFormat": spec.E2M1,
        "Int4Weights": spec.quantize_int4(x, group_size=32),
        "Program": spec.trace(lambda a: spec.ops.reglu(a)),
        "ScaledProduct": spec.scaled_matmul(q, q),
        "Report": report,
        "Card": bq.Card(90, True, 132, 232448),
        "Plan": bq.Plan(kernel="tiles", tile_rows=64),
        "Kernel": bq.Kernel("amax_portable", "amax", "cpu", True, "", ""),
        "Inspection": checkpoints.Inspection("modelopt", {"nvfp4": 1}, 2, 1, 96, [finding]),
        "Conversion": checkpoints.Conversion("quantized", "nvfp4", ["a"], {}, [], 256, 96),
    }


# pickle.dumps(pickled_values()) in release 0.1.0, whose spec had all its modules in one folder.
PICKLE = zlib.decompress(
    base64.b64decode("""
eNrNWN1vXEcVv/vtXdvNJkHFSBCWSEW2lbh2bImoaRMndmMlN15CGguJEN3M3ju7c3fvV+/Hrh3q1pVq15amD22mouWhf0CReOGt
tMIg9anpM6IUBA9ICGh46iOEc+7cXW/tTcubudb4zp2PM2fO+Z2Z39mN7Jt/PqbEz7oY58UfRMQJzbvUEPwbNcvVW89jgxZ4VJ96
vtfHUvfExMsCZww1qGvT0F8TfGz/hL2uoaVutTcx71Pd9KjgX98/TXYEgudvyCG9OVmH2DAj57Tr3pzgBWpRmzrhABl117dJCDJG
n5VjLscNPVHsGM/SM/aM4NmaCePULB+1cXtBQDTZkuIjtulodNVzHVxEVXjRJqtam1gRFUvzY9JsvMBIoDnEETt8BKumUzcdM1yD
7yNhxw003bW9RNEdno+ng2KPO5HtrU1Br0+n7MgKTeL7BGw1ooEBXCcI/UhHhWG7OBK26xhyyD3QZVMspGriVXFDjKsptbwp2Hd5
zgjXYnPxdH1O7GzL3gxPPS2q1erVh/DE/1QlFLWdhXm5AeWComxA2YWiQNs8lA0ou9i/AeXX8IKyC0XZhX4oG1B2dwWIiWo8Fxtf
qGVeCnRiUc2PLPBSgUyONyb9CfBjAJ7xKex+OKRO4PrJiCwBe8L+iOdZsL/h1cnxmSfHg0ljAiYV0fixPLGUKKrw0l3qu0krz7Yo
9eAVmmjPLG1TB6bJEWbDEewiL3Vcv6VJs/BC3XJJOHtG8JLjOlrsJWgeCkgY+QSqsJes73bA92me1V0LKhVeNEzwR2i6IDwDveAg
uUuLrLkRYC9zdhWw+BgjBmzHN+K1A7H8t98lAwMtYATWVyubuEIu+UqrlS3Q2iAhEewJNo4uZZNdh6bV8pZgT/J0NNPvyBcGOrLy
y9deW/j3iXfW//XGGy89d/qDv/5ic/N8lBWfv7O5eSLKvvI5Ogq8EGszYDFQjN0CMUFDUTovKo98YjEjiQulEw4Im2Bndhayzh9O
XEzQUVjy3cjDA+VAkDaSHmb3wjLPiklthB3phWrOXsWAZ19jY+x7aoWd5TnwpesL9tQOO1dlz/DM6qQt2IUeUtg8u8gusQW2CO9n
2WW2xIsQo5qEalRjV1SFXYWismtsmect06EE5H2/2vNagppcZDrhWZxyI/FZ0SN+aEpEHDgk+/qK13v1e3B4FYKQ6C3YrpquqhU1
HYqXBbt50Bvz0hvzDx8+ePCnP378/s9/Vjx6cnZxZXZx8ebKykodn3an01G+4kH7szsH5Z+U8k+++NL/JKEBFkGQam69HtBwEH4y
mzFUzbN7UGWzg4A61pVc2feOkTUq4+rL13mrT0p53zuWMmxTu0bhiMFAHhBYUkY5PQjb3blx7D967kDt8+DeMAoGRQTaZu6rbJPd
0yJy9q7aKpzqNZMEogoIfKwvJspxTNzCw+8Z0iFrt/vCg3W6gcFWDwQFHLswXOxFBlsD0Y+zMT58xQnnfkjNBsOb85v7oQ1xMKd1
km72G8C0DAhYcf+e0VpZAHk2RKxdUtDaMYhpXTmkZ3Gl3ulsv/X2Ya2//fa777373q/uH9b6H3362X8+/ezBw8NaPz5MBuEE7h81
BTiBe2MjmPjp+Y/v3z//f60kBP5F5RAfVDIE1Xjhuu82fGIPuFpDn+im0xDs9z3yXCR+I0IWGnPbvEVJG9nAJzx7jZJ6TCpx21t4
Lf0F6ilZhwtvxEzYKFxlARw+n+BJ0WtBvpm1UERv+j/4UMxgSUybe40FoHumHdm4UmoraWX/7K6E02IijGwQjpaMHBIigfQs5OTj
46jZBLa+Dn9A/egqdF+YOTdzbnpq+tT0FLzPoS6V6VNdDaCarFuZrsycintnTnUXqpypzCItG30OLx8DLGog7WZP8G/tt2l8PRka
pBEwWTQLKUWRTLyftqW3YpCU839//dLczNhvsXzYyizKO+IG9VwfND4g2wV/WRRSn7i/WY5l95hQmxe6SdFtaGgDOcbD/ylXB/57
XNZD19cZcU9LYsSPfbFVkuN9Q32dmhbkbbIV0xSfBgE1TkuKB3dASXY1GlFdUEhAgCPRAKzTZsvsLs/prgEqqfPsDjDmjE080TwK
mvPhZTMAM+lsGZoAHqlV0cfrQiBfaSBfFUm+2F1kXaWYY/S4MbLfn7AXwDHffoSpaNs0qKMDQyt1VwNd7g3k0inJpWt9XJr9eNAl
nH7EEZDIuNUbgRB8FQo/Ypj1OvUh1rTEGgov77UlnBsaSwZFbhj5sRMhQKwoCKkff5TA7zHwqA8XfokaDarpJICR6zDSp/UoIFb8
kXPcMBaAucoCpBuCl/cMNOVZBCK0qfbBh5d04pGaaWFKqv5IpquhTcQ2PyKDwHd1cDv6W32Fl8EFPqDcAxokyfJVhWcUXO46CBfN
ayC7ebN/gXyL+g4FIOVCEzfLi/iWBEydT75iSlXlhZD5lBhYPaqzyGkF8UqyFRpH2pBrQXZRW8NtVvkQaKpB2oZ9RawH0EuRDPG8
mix7vM8Ahhl4CAXRJP0hdIyPYq6pYXSRGiaPadcT7GleqCEnd8CMGd2L0NiR48QjtvEXChIgkVcEJgg2nkBNC8TC4iU4AL1uWvid
PgUAhXrLc4ErBUCYemOaTr/FCoYJsIBjBg48AI3leiGmp8lvFuuCHVdTAR91Q4a2SYIRQiyPzjHk+e1IE6l3+BBksgaADWHRdDH+
CpdlS98vJy0TNxnnQN30uW7i62iswVRA6rQX9nlZg6yWTEnC151UsAEqpIFp80zFDCpVUgUoErTIguu0Ac9fahF9b0xz+wsYIokt
i32/Mo2w42B4spZESYoIAllUy/QwaVwXzSsg4Tbm424ER1mCmWUlxUc7vhnCHrSujaJaNPVfq6fzeQ==
""")
)


def assert_same_value(old, new):
    assert type(old) is type(new)
    if isinstance(new, np.ndarray):
        assert (old.dtype, old.shape, old.tobytes()) == (new.dtype, new.shape, new.tobytes())
    elif isinstance(new, spec.Report):
        assert (str(old), old.as_dict()) == (str(new), new.as_dict())
        assert_same_value(old.map.mismatches.blocks, new.map.mismatches.blocks)
    elif isinstance(new, spec.Int4Weights):
        assert_same_value(spec.dequantize_int4(old), spec.dequantize_int4(new))
    elif isinstance(new, spec.Quantized | spec.Grouped):
        assert repr(old) == repr(new)
        assert_same_value(bq.dequantize(old), spec.dequantize(new))
    else:
        assert old == new


def test_old_pickles_load_and_can_be_pickled_again():
    old, new = pickle.loads(PICKLE), pickled_values()
    assert list(old) == list(new)
    new["Report"].recipes.remove("mxfp4:torchao-rceil-exact")  # That release did not have it.
    for name, value in old.items():
        assert_same_value(value, new[name])
        assert_same_value(pickle.loads(pickle.dumps(value)), new[name])


def test_an_old_pickle_loads_before_the_package_is_imported():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    old = b"cblockquant_spec.quantized\nQuantized\n."
    folder = Path(spec.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", program], input=old, cwd=folder)
    assert output.decode().strip() == str(spec.Quantized)
