import sys
import tempfile
from pathlib import Path

from benchmarks import building, real_packages

SUITES = {"building": building.report, "real_packages": real_packages.report}

for name in sys.argv[1:] or SUITES:
    if name not in SUITES:
        sys.exit(f"usage: python -m benchmarks [{' | '.join(SUITES)}]")
    with tempfile.TemporaryDirectory() as folder:
        SUITES[name](Path(folder))
