"""The Triton kernels on a CPU, through Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
def test_the_kernels_equal_plain_pytorch():
    """In its own process, as torch and transformers act differently once they can import Triton."""
    path = [str(ROOT / ".venv/triton"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TRITON_INTERPRET": "1"}
    cases = Path(__file__).with_name("interpreted_kernels.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", cases], env=environment)
    assert done.returncode == 0, "See the output below. tests/setup.sh installs Triton."
