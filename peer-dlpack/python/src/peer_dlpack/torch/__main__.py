"""Runs a Python program with PyTorch's copies between devices sent through peer_dlpack."""

import argparse
import atexit
import importlib
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import peer_dlpack


class InstallOnImport:
    """A finder that calls `install` as soon as the program has imported PyTorch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        specs = (it.find_spec(name, path, target) for it in sys.meta_path if it is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def install() -> None:
    # Not through the package, which may be what is importing PyTorch.
    importlib.import_module("peer_dlpack.torch._install").install()


def report(process: int) -> None:
    if os.getpid() != process:
        return
    counts = [
        f"{kind} {it['moves']:,} ({it['bytes'] / 1e6:,.0f} MB)"
        for kind, it in peer_dlpack.stats().items()
        if it["moves"]
    ]
    print(f"peer_dlpack moves: {', '.join(counts) or 'none'}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m peer_dlpack.torch",
        usage="%(prog)s (script.py | -m module) [argument ...]",
        description=__doc__,
    )
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", help="the script or the module")
    # What follows the program is its own, whatever it looks like.
    end = 3 if sys.argv[1:2] == ["-m"] else 2
    options = parser.parse_args(sys.argv[1:end])
    if not options.m and not Path(options.program).exists():
        parser.error(f"there is no file {options.program!r}; to run a module, use -m")
    sys.argv = [options.program, *sys.argv[end:]]

    # The package was imported without its functions, so the next import must run it again.
    del sys.modules["peer_dlpack.torch"], peer_dlpack.torch
    if "torch" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, InstallOnImport())
    atexit.register(report, os.getpid())
    if options.m:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = str(Path(options.program).resolve().parent)
        runpy.run_path(os.path.abspath(options.program), run_name="__main__")


if __name__ == "__main__":
    main()
