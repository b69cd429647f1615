import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    building,
    conda,
    daily_loop,
    data_sets,
    guard,
    real_packages,
    real_work,
    shipping,
    site_load,
    year,
)

SUITES = {
    "building": building.report,
    "shipping": shipping.report,
    "building-growth": building.report_growth,
    "shipping-growth": shipping.report_growth,
    "daily-loop": daily_loop.report,
    "daily-loop-growth": daily_loop.report_growth,
    "data": data_sets.report,
    "guard": guard.report,
    "conda": conda.report,
    "site-load": site_load.report,
    "year": year.report,
    "real-packages": real_packages.report,
    "real-work": real_work.report,
}

for name in sys.argv[1:] or SUITES:
    if name not in SUITES:
        sys.exit(f"usage: python -m benchmarks [{' | '.join(SUITES)}]")
    with tempfile.TemporaryDirectory() as folder:
        before = dict(os.environ)
        SUITES[name](Path(folder))
        os.environ.clear()
        os.environ.update(before)
        print()
