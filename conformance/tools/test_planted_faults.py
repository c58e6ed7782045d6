"""planted_faults.py takes too long to run here, but its table must follow the source."""

import pytest

from tools.planted_faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_the_fault_can_still_be_planted(fault):
    assert fault.planted_text(ROOT) != (ROOT / fault.file).read_text("utf-8")
    assert (ROOT / "conformance" / fault.tests.split()[0]).exists()
