"""Runs a command as a runtime would, in a root that has only the driver files that a CDI spec provides.

The root is an overlay of this machine's own, from which NVIDIA's driver is deleted.
Usage, in a new mount namespace: sandbox.py SCRATCH_DIRECTORY COMMAND...
The directory holds `edits.json`, the spec's container edits.
"""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path
from typing import Any

KERNEL_DIRECTORIES = ["/proc", "/sys", "/dev"]
STANDARD_DEVICES = ["null", "zero", "full", "random", "urandom"]
DRIVER_FILE_NAME = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[-\w]+|\w+_nvidia)\.so[.\d]*")


def run_mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def get_inner_path(rootfs: Path, path: str | Path) -> Path:
    """Links are resolved in this machine's root, of which `rootfs` is a copy."""
    path = Path(path)
    return rootfs / path.parent.resolve().relative_to("/") / path.name


def mount_overlays(scratch: Path, rootfs: Path) -> None:
    mount_points = {Path(line.split()[4]) for line in Path("/proc/self/mountinfo").read_text().splitlines()}
    for index, mount_point in enumerate(sorted(mount_points)):
        if any(mount_point.is_relative_to(path) for path in [*KERNEL_DIRECTORIES, scratch]):
            continue
        target = get_inner_path(rootfs, mount_point)
        if mount_point.is_dir() and target.is_dir():
            layers = {name: scratch / f"{name}-{index}" for name in ["upperdir", "workdir"]}
            for directory in layers.values():
                directory.mkdir()
            options = ",".join(f"{name}={path}" for name, path in {"lowerdir": mount_point, **layers}.items())
            # Not every file system can be a lower layer. The command then runs without it.
            command = ["mount", "--no-mtab", "-t", "overlay", "-o", options, "overlay", str(target)]
            subprocess.run(command, check=mount_point == Path("/"), stderr=subprocess.DEVNULL)


def delete_driver_files(rootfs: Path, host_paths: list[Path]) -> None:
    """Deletes `host_paths`, and the driver's libraries and links beside them or in the default directories."""
    directories = {path.parent for path in host_paths} | {Path("/usr/lib64"), *Path("/usr/lib").glob("*-linux-gnu")}
    libraries = [
        path for parent in directories for path in parent.glob("lib*") if DRIVER_FILE_NAME.fullmatch(path.name)
    ]
    for path in host_paths + libraries:
        get_inner_path(rootfs, path).unlink(missing_ok=True)


def create_devices(rootfs: Path, nodes: list[dict[str, Any]]) -> None:
    run_mount("-t", "tmpfs", "dev", rootfs / "dev")
    (rootfs / "dev/shm").mkdir()
    (rootfs / "dev/fd").symlink_to("/proc/self/fd")
    numbers = {f"/dev/{name}": os.stat(f"/dev/{name}").st_rdev for name in STANDARD_DEVICES}
    numbers |= {node["path"]: os.makedev(node["major"], node["minor"]) for node in nodes}
    for path, number in numbers.items():
        get_inner_path(rootfs, path).parent.mkdir(exist_ok=True)
        os.mknod(get_inner_path(rootfs, path), stat.S_IFCHR | 0o666, number)


def bind_files(rootfs: Path, mounts: list[dict[str, Any]]) -> None:
    for mount in mounts:
        target = get_inner_path(rootfs, mount["containerPath"])
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        target.touch()
        run_mount("-o", ",".join(mount["options"]), mount["hostPath"], target)


def run_hooks(scratch: Path, edits: dict[str, Any]) -> None:
    rules = [{**node, "allow": True} for node in edits["deviceNodes"]]
    config = {
        "root": {"path": "rootfs"},
        "mounts": [{"destination": "/dev", "type": "tmpfs"}],
        "linux": {"resources": {"devices": rules}},
    }
    (scratch / "config.json").write_text(json.dumps(config))
    for hook in edits["hooks"]:
        state = json.dumps({"bundle": str(scratch)})
        if status := subprocess.run(hook["args"], input=state, text=True, env={}, check=False).returncode:
            sys.exit(status)


def main() -> None:
    scratch = Path(sys.argv[1])
    edits = json.loads((scratch / "edits.json").read_text())
    run_mount("-t", "tmpfs", "scratch", scratch)
    rootfs = scratch / "rootfs"
    rootfs.mkdir()
    mount_overlays(scratch, rootfs)
    delete_driver_files(rootfs, [Path(path) for path in edits["hiddenPaths"]])
    for path in ["/proc", "/sys"]:
        run_mount("--rbind", path, get_inner_path(rootfs, path))
    create_devices(rootfs, edits["deviceNodes"])
    bind_files(rootfs, edits["mounts"])
    run_hooks(scratch, edits)
    os.environ.update(variable.split("=", 1) for variable in edits["env"])
    os.chroot(rootfs)
    os.chdir("/")
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
