"""Installs conda-forge packages without conda: conda_install.py PREFIX SPEC..."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(
        records,
        prefix,
        cache_dir=prefix.parent / "conda-packages",
        show_progress=sys.stderr.isatty(),
    )


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
