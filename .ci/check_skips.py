"""Fails if a test in a JUnit report was skipped for want of something that CI installs."""

import re
import sys
from xml.etree import ElementTree

# Hardware that CI may lack, and its compiler.
ALLOWED = re.compile(r"GPU|CUDA|nvcc|this CPU", re.IGNORECASE)
NEVER_ALLOWED = re.compile(r"qemu|aarch64-linux|NVRTC|could not import '(?!cupy)", re.IGNORECASE)

# Each of these must be part of the name of a test that passed.
REQUIRED = (
    "test_other_cpus.*(neon|aarch64)",
    "test_install",
    "test_checkpoint_loading",
    "test_compilers.*clang",
)


def main(report: str) -> None:
    faults, passed = [], []
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        skipped = case.find("skipped")
        if skipped is None:
            passed.append(name)
        elif skipped.get("type") != "pytest.xfail":
            # A module that is skipped whole has its reason only in the text.
            message = skipped.get("message", "")
            reason = (skipped.text or "") if message == "collection skipped" else message
            if NEVER_ALLOWED.search(reason) or not ALLOWED.search(reason):
                faults.append(f"{name} was skipped: {reason}")
    for pattern in REQUIRED:
        if not any(re.search(pattern, name, re.IGNORECASE) for name in passed):
            faults.append(f"no test that matches {pattern!r} ran")
    if faults:
        sys.exit("\n".join(faults))
    print("No test was skipped for want of a tool or a package.")


if __name__ == "__main__":
    main(sys.argv[1])
