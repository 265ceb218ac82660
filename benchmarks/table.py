"""python benchmarks/table.py

The time and memory that it takes to read a CSV file of a million rows and 50 columns, and to prepare a run's inputs.
Then the same for 200 rows of ever more columns. Times are CPU times.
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


def write_wide_table(file: str) -> None:
    import numpy as np
    import pandas as pd

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, int(Path(file).stem))).round(5)).add_prefix("n")
    frame.assign(label=np.arange(200) % 2, domain=np.arange(200) // 50).to_csv(file, index=False)


def load_table(file: str) -> None:
    from domainbed_drm.core.spec.run_spec import RunSpec
    from domainbed_drm.core.warm import keep_warm
    from domainbed_drm.training.batches.run_data import open_data

    start = time.process_time()
    with keep_warm():
        open_data(RunSpec(dataset=f"table:{file}"), {})
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    size = Path(file).stat().st_size
    print(f"{Path(file).name}: {size / 1e6:,.0f} MB in {seconds:.1f} s, with a peak of {peak / 1e6:.2f} GB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"write": write_table, "write_wide": write_wide_table, "load": load_table}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for name in ("large", "768", "3072", "7680"):
                # Each in a process of its own, so that the peak is the loading's.
                for task in ("write" if name == "large" else "write_wide", "load"):
                    subprocess.run([sys.executable, __file__, task, f"{folder}/{name}.csv"], check=True)
