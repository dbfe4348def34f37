"""The rows that time the loading of a table. Run as a module, it writes the tables, or loads one."""

import json
import pathlib
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from tools.bench.timing import Row, duration

ROWS, MORE_ROWS, CLIENTS, INPUTS = 1_000_000, 10_000_000, 10_000, 10
_GOAL_SECONDS = {"csv": 2.5, "parquet": 4}
_MOST_TIMES, _MOST_GROWTH_MIB = 12, 32  # The nine million more examples would take about 1,000 MiB.


def loading(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    def in_own_process(*arguments: object) -> dict[str, float]:
        command = [sys.executable, "-m", "tools.bench.data", *map(str, arguments)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    in_own_process("write", folder)
    for kind, goal in _GOAL_SECONDS.items():
        runs = [in_own_process("load", folder / f"{ROWS}.{kind}") for _ in range(repeats)]
        seconds, library, peak = (statistics.median(run[name] for run in runs) for name in runs[0])
        more = in_own_process("load", folder / f"{MORE_ROWS}.{kind}")
        times, growth = more["seconds"] / seconds, more["peak_mib"] - peak
        yield Row(
            f"Loading a million rows of {'CSV' if kind == 'csv' else 'Parquet'}, against its parser alone",
            duration(seconds),
            duration(library),
            f"{duration(seconds)} of CPU; ten million take {times:.1f}× and {growth:+.0f} MiB",
            f"< {goal} s; ≤ {_MOST_TIMES}×, < +{_MOST_GROWTH_MIB} MiB",
            seconds < goal and times <= _MOST_TIMES and growth < _MOST_GROWTH_MIB,
            peak,
        )


def _write(folder: pathlib.Path) -> dict[str, float]:
    import numpy as np
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)
    table = pyarrow.table(
        {
            "client": [f"user{number}" for number in random.integers(0, CLIENTS, ROWS).tolist()],
            **{f"x{index}": random.normal(size=ROWS).round(4) for index in range(INPUTS)},
            "y": random.integers(0, 3, ROWS),
        }
    )
    for rows in (ROWS, MORE_ROWS):
        repeated = pyarrow.concat_tables([table] * (rows // ROWS))
        pyarrow.csv.write_csv(repeated, folder / f"{rows}.csv")
        pyarrow.parquet.write_table(repeated, folder / f"{rows}.parquet")
    return {}


def _load(path: pathlib.Path) -> dict[str, float]:
    from task_builder.runtime.data import open_clients
    from task_builder.runtime.schema import ExampleSchema, Feature

    started = time.process_time()
    clients = open_clients(
        path, ExampleSchema((Feature("x", "float32", (INPUTS,)),), Feature("y", "int32", (1,)))
    )
    loaded, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if path.suffix == ".csv":
        import pyarrow.csv

        pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False))
    else:
        import pyarrow.parquet

        pyarrow.parquet.ParquetFile(path).read(use_threads=False)
    parsed = time.process_time()
    assert sum(map(clients.count, range(len(clients.ids)))) == int(path.stem)
    return {"seconds": loaded - started, "library_seconds": parsed - loaded, "peak_mib": peak}


if __name__ == "__main__":
    print(json.dumps({"write": _write, "load": _load}[sys.argv[1]](pathlib.Path(sys.argv[2]))))
