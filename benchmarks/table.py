"""python benchmarks/table.py

The time and memory that it takes to read a CSV file of a million rows and 50 columns, and to prepare a run's inputs.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS, NUMBERS, CATEGORIES = 1_000_000, 38, 10


def write_table(file: str) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv

    stream = np.random.default_rng(0)
    columns = {
        f"n{n}": pa.array(stream.normal(size=ROWS).round(5), mask=stream.random(ROWS) < 0.05) for n in range(NUMBERS)
    }
    columns |= {f"c{n}": stream.choice([f"kind é{k}" for k in range(20)], ROWS) for n in range(CATEGORIES)}
    columns |= {"label": stream.choice(["yes", "no"], ROWS), "domain": stream.choice(list("abcd"), ROWS)}
    csv.write_csv(pa.table(columns), file)


def load_table(file: str) -> None:
    from domainbed_drm.core.spec import RunSpec
    from domainbed_drm.core.warm import keep_warm
    from domainbed_drm.training.data import open_data

    start = time.perf_counter()
    with keep_warm():
        open_data(RunSpec(dataset=f"table:{file}"), {})
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{Path(file).stat().st_size / 1e6:,.0f} MB in {seconds:.1f} s, with a peak of {peak / 1e6:.2f} GB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"write": write_table, "load": load_table}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for task in ("write", "load"):  # each in a process of its own, so that the peak is the loading's
                subprocess.run([sys.executable, __file__, task, f"{folder}/large.csv"], check=True)
