"""Prints the table of docs/performance.md."""

import argparse
import functools
import json
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator

from tools.bench import browser, commands, data, inputs
from tools.bench.timing import PEERS_PYTHON, Row, command
from tools.isolation import can_isolate, run_isolated

_START_SERVERS = ("simulated_round", "against_flower", "edge", "secure")
_NEED_PEERS = ("against_pfl", "against_flower", "from_pytorch", "private_steps")


def _in_own_process(group: str, folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    """So that each has a peak memory of its own."""
    arguments = [sys.executable, "-m", "tools.bench.calls", group, folder, str(repeats)]
    if group not in _START_SERVERS:
        command(*arguments)()
    elif not can_isolate():
        print(
            f"Left out: {group} needs a network namespace, and this user cannot make one.",
            file=sys.stderr,
        )
        return
    elif run_isolated(arguments, folder / "log", 1800):
        sys.exit((folder / "log").read_text()[-3000:])
    yield from (Row(**fields) for fields in json.loads((folder / "rows.json").read_text()))


GROUPS: dict[str, Callable[[pathlib.Path, int], Iterator[Row]]] = {
    "start_up": commands.start_up,
    "calibration": functools.partial(_in_own_process, "calibration"),
    "warm_service": commands.warm_service,
    "simulated_round": functools.partial(_in_own_process, "simulated_round"),
    "against_pfl": functools.partial(_in_own_process, "against_pfl"),
    "against_flower": functools.partial(_in_own_process, "against_flower"),
    "from_pytorch": functools.partial(_in_own_process, "from_pytorch"),
    "embedding": functools.partial(_in_own_process, "embedding"),
    "device": functools.partial(_in_own_process, "device"),
    "data": data.loading,
    "edge": functools.partial(_in_own_process, "edge"),
    "secure": functools.partial(_in_own_process, "secure"),
    "ledger": functools.partial(_in_own_process, "ledger"),
    "device_client": functools.partial(_in_own_process, "device_client"),
    "browser": browser.rows,
    "private_steps": functools.partial(_in_own_process, "private_steps"),
    "largest": commands.largest,
    "recurrent": commands.recurrent,
    "scaling": commands.scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    if not inputs.ODP_SAMPLE.is_dir():
        print(
            f"ODP's sample is not in {inputs.ODP_SAMPLE}: an MLP stands in, with no plan of ODP's.",
            file=sys.stderr,
        )
    print(
        "| Figure | Ours | Baseline | Result | Goal | Met | Peak MiB |\n|---|---|---|---|---|---|---|",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        command(sys.executable, "-m", "tools.bench.inputs", folder)()
        for group in flags.only:
            if group in _NEED_PEERS and not PEERS_PYTHON.exists():
                print(f"Left out: {group} needs the environment that `make peers` sets up.", file=sys.stderr)
                continue
            for row in GROUPS[group](pathlib.Path(folder), flags.repeats):
                verdict = "yes" if row.met else "**no**"
                cells = (
                    row.name,
                    row.ours,
                    row.baseline,
                    row.result,
                    row.goal,
                    verdict,
                    f"{row.peak_mib:,.0f}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
