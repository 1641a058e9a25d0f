"""Runs a Python program with PyTorch's copies between devices sent through peer_dlpack."""

import argparse
import atexit
import builtins
import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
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
            loader = spec.loader

            def execute_and_install(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                install()

            loader.exec_module = execute_and_install  # type: ignore[method-assign]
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


def run(program: str, is_module: bool) -> None:
    """Run it as `python` does. `runpy`'s public functions would take `__main__` away again before
    the program's threads and exit handlers have ended, and they could then pickle nothing of it.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.abspath(program)
    if is_module:
        run_as_main(program)
    elif pkgutil.get_importer(path):
        sys.path[0] = path
        run_as_main("__main__", alter_argv=False)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = str(Path(path).resolve().parent)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m peer_dlpack.torch",
        usage="%(prog)s (script.py | -m module) [argument ...]",
        description=__doc__,
    )
    program = parser.add_mutually_exclusive_group(required=True)
    program.add_argument("script", nargs="?", help="a file, a folder or a zip file")
    program.add_argument("-m", dest="module", help="a module, as for `python -m`")
    # What follows the program is its own, whatever it looks like.
    end = 3 if sys.argv[1:2] == ["-m"] else 2
    options = parser.parse_args(sys.argv[1:end])
    if options.script and not Path(options.script).exists():
        parser.error(f"there is no file {options.script!r}; to run a module, use -m")
    sys.argv = [options.script or options.module, *sys.argv[end:]]

    # The package was imported without its functions, so the next import must run it again.
    del sys.modules["peer_dlpack.torch"], peer_dlpack.torch
    if "torch" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, InstallOnImport())
    atexit.register(report, os.getpid())
    run(sys.argv[0], is_module=options.script is None)


if __name__ == "__main__":
    main()
