"""Prints the speed table beside PyTorch, CuPy and JAX, and writes it as JSON.

A ratio is the other's median time over ours, in this run: above 1, we are faster. The exit status
is 1 if a row broke or gave a wrong byte; a missed target is only reported.
"""

import argparse
import ctypes
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import contenders
import programs
import rows
import sharing
import small
import streaming
import torch
from contenders import LINK, OURS, PYTORCH
from measure import GIB, KIB, MIB, Effort, size_name

import peer_dlpack as pd
import peer_dlpack.torch as pdt

TABLE = [*small.ROWS, *rows.TABLE]
ROWS = {
    row.__name__: row
    for row in [*TABLE, rows.linear, programs.programs, *streaming.ROWS, sharing.sharing]
}
PARTS = [*ROWS, "sweep", "two-cores", "four-cores"]
PINNED_TARGET = 128 * MIB
# What any build must reach, below the targets.
FLOORS = {"GPU to GPU, staged, 1 GiB": {LINK: 0.8}, "Pageable to GPU, 1 GiB": {PYTORCH: 4}}


class Report:
    def __init__(self, path):
        self.path = path
        self.data = {"machine": machine(), "table": [], "sweep": {}, "errors": []}
        self.data |= {"two_cores": [], "four_cores": [], "pinned_bytes": 0}

    def add(self, row, case):
        ours = case.seconds[OURS]
        ratios = {name: it / ours for name, it in case.seconds.items() if name != OURS}
        targets = {name: it for name, it in case.targets.items() if name in ratios}
        passed = all(ratios[name] >= it for name, it in targets.items()) if targets else None
        entry = vars(case) | {"row": row, "ratios": ratios, "targets": targets, "passed": passed}
        self.data["table"].append(entry)
        self.data["pinned_bytes"] = max(self.data["pinned_bytes"], pd.pinned_bytes())
        others = "; ".join(
            f"{ratio:.2f}x {name}" + (f" (target {targets[name]:g})" if name in targets else "")
            for name, ratio in ratios.items()
        )
        rate = case.bytes / ours / 1e9
        print(f"{verdict(passed)} {case.name:46}{ours * 1e3:9.4f} ms{rate:7.1f} GB/s  {others}")

    def attempt(self, name, function, *arguments):
        start = time.monotonic()
        try:
            function(*arguments)
        except Exception:
            self.data["errors"].append({"part": name, "error": traceback.format_exc()})
            print(f"ERROR in {name}:\n{traceback.format_exc(limit=-2)}")
        self.data.setdefault("wall_seconds", {})[name] = round(time.monotonic() - start, 1)
        self.path.write_text(json.dumps(self.data, indent=1))
        torch.cuda.empty_cache()
        # Or the next row's "new" host memory would be this row's, with its pages still mapped.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def verdict(passed):
    return {True: "pass", False: "MISS", None: "    "}[passed]


def machine():
    return {
        "gpu": torch.cuda.get_device_name(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "peer_dlpack": pd.__version__,
    }


def run_row(report, name, setup, confined):
    for case in ROWS[name](setup):
        if confined and PYTORCH in case.seconds:
            case.targets = {PYTORCH: 0.9}
        report.add(name, case)


def sweep(report, setup):
    """Seconds against size. "own path" is ours with no hand-over to `Tensor.to`."""
    effort, data = Effort(0.02, 3, setup.effort.slow_peers), setup.data
    for move, directions in contenders.DIRECTIONS.items():
        name = move.__name__
        points = report.data["sweep"][name] = []
        for count in (4 * KIB << shift for shift in range(0, 17, 2)):
            movers = move(data, count, effort)
            if name != "staged" and count < MIB:
                source, device = (data.host, "cuda") if name == "upload" else (data.gpu, "cpu")
                movers["own path"] = lambda x=source[:count], to=device: pdt.to([x], to)[0]
            seconds = data.race_with_link(movers, directions, count, effort)
            points.append({"bytes": count, "seconds": seconds})
        for mover in points[0]["seconds"]:
            timed = [it for it in points if mover in it["seconds"]]
            rates = "".join(f"{it['bytes'] / it['seconds'][mover] / 1e9:7.2f}" for it in timed)
            print(f"     GB/s, {size_name(4 * KIB)} x4.. {name:9}{mover:23}{rates}")


def physical_cores(count):
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    return set(list(cores.values())[:count])


def confine(report, key, cores, names):
    """The child inherits this thread's affinity, so it sizes every thread pool for those cores."""
    print(f"Confined to {cores} cores:")
    everywhere = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder:
        path, only = Path(folder, "confined.json"), ",".join(names)
        os.sched_setaffinity(0, physical_cores(cores))
        try:
            command = [sys.executable, __file__, "--confined", "--only", only, "--json", path]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": str(cores)}, timeout=300)
        finally:
            os.sched_setaffinity(0, everywhere)
        confined = json.loads(path.read_text())
    report.data[key] = confined["table"]
    report.data["errors"] += confined["errors"]


def summarise(report):
    data = report.data
    for case in data["table"]:
        for name, floor in FLOORS.get(case["name"], {}).items():
            if ratio := case["ratios"].get(name):
                print(
                    f"{verdict(ratio >= floor)} {case['name']}: {ratio:.2f}x {name}, floor {floor}"
                )
    pinned = data["pinned_bytes"]
    print(f"{verdict(pinned <= PINNED_TARGET)} Pinned: {size_name(pinned)}, at most 128 MiB")
    verdicts = [case["passed"] for case in data["table"] + data["two_cores"] + data["four_cores"]]
    print(
        f"{verdicts.count(True)} cases met their targets, {verdicts.count(False)} missed, "
        f"{len(data['errors'])} broke, in {sum(data['wall_seconds'].values()):.0f} s: {report.path}"
    )


def arguments():
    def parts(text):
        if unknown := set(text.split(",")) - set(PARTS):
            raise argparse.ArgumentTypeError(f"no {sorted(unknown)}; there are {', '.join(PARTS)}")
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=parts, metavar="ROW,...", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="few repeats and no slow peers")
    default = Path(os.environ.get("OUT", "."), "speed.json")
    parser.add_argument("--json", type=Path, default=default, help="default: $OUT/speed.json")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    options = arguments()
    sys.stdout.reconfigure(line_buffering=True)
    if not (pd.is_available() and torch.cuda.is_available()):
        sys.exit("this benchmark needs a GPU that PyTorch can use")
    parts = options.only or [it for it in PARTS if not (options.quick and it.endswith("cores"))]
    if options.confined:
        setup = rows.Setup(contenders.Data(), Effort(0.06, 3), (256 * MIB,), others=False)
    else:
        effort = Effort(0.05, 3, slow_peers=False) if options.quick else Effort()
        setup = rows.Setup(contenders.Data(), effort, (256 * MIB, GIB), others=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    report = Report(options.json)
    print(", ".join(f"{key} {value}" for key, value in report.data["machine"].items()))
    for name in parts:
        if name == "sweep":
            report.attempt(name, sweep, report, setup)
        elif name == "two-cores":
            table = [row.__name__ for row in TABLE]
            names = [it for it in table if it in parts] or table
            report.attempt(name, confine, report, "two_cores", 2, names)
        elif name == "four-cores":
            report.attempt(name, confine, report, "four_cores", 4, ["offload"])
        else:
            report.attempt(name, run_row, report, name, setup, options.confined)
    if not options.confined:
        summarise(report)
    sys.exit(bool(report.data["errors"]))


if __name__ == "__main__":
    main()
