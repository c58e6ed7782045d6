"""What release 0.1.0 wrote still opens, and the same options still write the same tensors."""

import base64
import io
import tarfile

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant.checkpoints import convert, inspect
from support import models
from support.models import config_of, described, load

CT = "compressed-tensors"
X = np.linspace(-1, 2, 64, dtype=np.float32).reshape(2, 32)
SOURCE = {"a.q_proj.weight": X, "a.k_proj.weight": X / 4, "norm.weight": X[0, :2]}
RESULTS = {name: (CT, name) for name in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8")}
RESULTS |= {"modelopt": ("modelopt", "nvfp4"), "lone.safetensors": (CT, "nvfp4")}

# A tar file of RESULTS, as that release converted SOURCE.
ARCHIVE = base64.b64decode("""
/Td6WFoAAATm1rRGAgAhARwAAAAQz1jM4Hf/BeVdADYbyhhuGETnqdDO3KDqQ3jtpJ3TAQjMD1vUEXsRYlJoXFgzai3/5OQfDRAi
kdSJvPRBufMp6aiOmeRBdHaNRPt1eSnD54V5aparchYwm6kYhu/ztJssYqK7Kw2s3cJa7uMtzehodNHkdNXv1HlKYkfyJ42IWMAW
j8MMecIHYTWxmVIx0bR9cMWrlXdrcU35+3kSdFipThIhs6RR9oEiyxHWFPq9MIkhINbYRUZGLjHZjYnS0yhV/+PZ/KJAWacHlgoE
G3qEhMGYDmabs2twXyQA6I6idsvJ6lmDMeeqmUXGU68v5EKyaqoOgW5sfOYtZMA4nLW+aWb5KT92xxe9RLasymqmNlaBRWP+PqJb
bZbM9aXtqUc7nxSqKnt9/o+H1RnMC3cCPgObJP2jwh9WBCF3+id/r4GVjZcBRhjY4DLpsjb8J4PsXdR+ZUaT6FmcS7IQL4qwIhdZ
T5fjf5e8kqga3RxfExtBmjbuJitQACIat0ULupHT2nwl+9PRnR1Q8NNO9k+JRwUG6X7Bt2HbCddFJMKXZQVxnf1lX468cJTEAHpl
jplkgTKDYyvm71Wu9UJYvd1wpi6cHSeqt1TfV5MH4DbfcLx5x7c1tFTHq9Jugyk626O5/JSps/ykqOA5slNuE1xk5f52hx9TpzFY
tCrNGFKlwVBa7UVloPYQM4T32I2HTmV8m3ydA67+75akk+5fZWmMqrrhyF9UcyIvE5JMRcIZ1e24I198MrBs8cs7PTI3XDhie986
8gtNhxYSh6cw8YfG5dpYrmJ+ULYFHc3rDmK7ylUF87EUmPN7ZupaPXlrtMCXkKMUtqhNTRiTZu3X1QO2TQ4w/wRytHscACIFGKYw
bACskne4WKTlOJJZxOGjdaVz4j4TpcphL9o7uMBk5WT3ezAHgR8fnXcUjaCYZRTpFAOvRAdABASrsravK7Vf+ocAZHsFUQzRnloX
s/L96Xo46QFr1hyifyw1ffFQyYnGA5CaRvBa4KrLzuWhnSGbWlVr6AVPRCP1bYdhlwhXA7PSRr1blx4wpjDvUo9xP8bbX26HBG+V
cxwHCQ4F568Pyl3gmMTVzxWwoSwEuPXzeX9p/dAmS/Ghx2Uo7Gpf9jBsLidFs4VPguFzcswl+DoEY/5aXDxeoO0NcyldZ1PYEbd2
VVnYX7cQzLlkAZuIOBG3YT5+62uuYumd1jZSPydVZybNfuxH3sVF4I8Ptqqq8vdHQ/D2lMAV3o0jHHuI3Z1K0G4cRozUdS1rwbEp
Aw66gkYaLOQaQpTF4Ek5tQ3F0A6yxbsTeSM28yjTTx9PCnM9D1t36h2mHB+NtE1D82RrB3AH5BfiBKT9PT5APoUhUY2AykUrPzq9
/xrpNX7E8Yfu2H5K35lwvvVGjiJBrwetv2IkpgBt54kKyXL9SB4XcH2qHq9NgKcFVEkDKzS4rceg/YwV2sZPwRtln8hm4IjWbOEy
b1n2BCUrDtvgFeskpLjA5b2N2Un8ijh53pYtywIIT6PORgmReDDJkd8IUX5aPnjqKC1UOw8Sz84NmnRInjZeAk+I3WU2CPlarM1m
KeepssD9BcEVK0PnHOFlhVBM6b/TBVmrVc35xyi4swmdcKbyA0GLRJO43vkHpdzjNeJXyYPKa+LlidRfioY6e/fvaQQdLin30TZi
2qT17vk54UqaWyC2XZM+TCLgcy2LgkF1l3hNuSn6Sde15KoujnFh4vO9xXzL393KSmy1Gj+ARY8b20GtSWEKRlHyMhcaKEF5z0p9
ncK6Ma3ugHDkYXldwFiYXz3yKTAiBBVlkTLjpfFnVa6Grr2kUabQ/P0LQWu/DB0P1McdK5yyH8JuYzsaoJFOEWnBQ7BUitZ4qIB8
rPu+uhtnajTwA24zYSbYCjnskQ8xuRnQKbluyFTeYHXdOO8Hr791vSL0tHogn242oEuQauq2od9YqWmDzDFO33yhMY7nUaVMtPFS
4f4BUZbh7IOBH0VxfS2z0c5ULEoI9SjzQtSXOAYvTz4snroYKbLHAAAAAACNG7RN0k9MDwABgQyA8AEACwrPkrHEZ/sCAAAAAARZ
Wg==
""")


@pytest.fixture
def released(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(ARCHIVE)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            path = tmp_path / "released" / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return tmp_path / "released"


@pytest.mark.parametrize("name", RESULTS)
def test_it_opens_whole(tmp_path, released, name):
    dialect, recipe = RESULTS[name]
    found = inspect(released / name)
    assert (found.dialect, found.formats, found.findings) == (dialect, {recipe: 2}, [])
    convert(released / name, tmp_path / "dense", to="dense", dtype="float32")
    amax = 2 if recipe == "nvfp4" else None
    values = {
        key: spec.dequantize(spec.quantize(x, f"{recipe}:{dialect}", amax=amax))
        for key, x in SOURCE.items()
        if x.ndim == 2
    }
    assert described(load(tmp_path / "dense")) == described(SOURCE | values)


@pytest.mark.parametrize("name", list(RESULTS)[:-1])
def test_it_is_written_again(tmp_path, released, name):
    dialect, recipe = RESULTS[name]
    source = models.save(tmp_path / "source", SOURCE, {"dtype": "float32"})
    convert(source, tmp_path / "now", to=dialect, recipe=recipe)
    assert described(load(tmp_path / "now")) == described(load(released / name))
    now, then = (config_of(f)["quantization_config"] for f in (tmp_path / "now", released / name))
    assert now | {"producer": None} == then | {"producer": None}
