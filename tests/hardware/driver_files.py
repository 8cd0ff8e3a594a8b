"""Describes the driver's installed files, its entries in /proc, and its device nodes."""

import mmap
import os
import re
import shutil
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

DRIVER_FILE_NAME = re.compile(r"nvidia|libcuda|libnvcuvid|nvoptix")
SYSTEM_DATA_DIRECTORIES = {"share": "/usr/share", "etc": "/etc"}
DATA_SUBDIRECTORIES = ["vulkan", "glvnd", "egl", "OpenCL", "nvidia"]
# Other files of /proc are only listed: their contents are unknown, and may identify the card.
READABLE_PROC_FILE = re.compile(r".*/(version|params|information|power|.*-minors|capabilities/.*)")
MAX_TEXT_BYTES = 4096
SHT_DYNAMIC = 6
DYNAMIC_TAGS = {1: "needed", 14: "soname"}


def read_dynamic_names(path: Path) -> dict[str, list[str]]:
    """Returns the DT_SONAME and DT_NEEDED entries of a 64-bit little-endian ELF file, and nothing for other files."""
    names: dict[str, list[str]] = {}
    with path.open("rb") as file:
        if file.read(6) != b"\x7fELF\x02\x01":
            return names
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            table_offset, entry_size, entry_count = struct.unpack_from("<40xQ10xHH", image)
            # Each is sh_type, sh_offset, sh_size and sh_link.
            sections = [
                struct.unpack_from("<4xI16xQQI", image, table_offset + index * entry_size)
                for index in range(entry_count)
            ]
            for section_type, offset, size, link in sections:
                if section_type != SHT_DYNAMIC:
                    continue
                for tag, value in struct.iter_unpack("<qQ", image[offset : offset + size]):
                    if tag in DYNAMIC_TAGS:
                        start = sections[link][1] + value
                        name = image[start : image.find(b"\0", start)].decode(errors="replace")
                        names.setdefault(DYNAMIC_TAGS[tag], []).append(name)
    return names


def describe_file(path: Path) -> dict[str, object]:
    try:
        if path.is_symlink():
            return {"link": os.readlink(path)}
        status = path.stat()
        description: dict[str, object] = {"size": status.st_size, "mode": stat.filemode(status.st_mode)}
        if path.is_file() and path.suffix in {".json", ".icd"} and status.st_size <= MAX_TEXT_BYTES:
            description["text"] = path.read_text(errors="replace")
        elif path.is_file():
            description.update(read_dynamic_names(path))
        return description
    except (OSError, IndexError, struct.error) as error:
        return {"error": type(error).__name__}


def list_files(directory: Path) -> Iterator[Path]:
    """Lists all but directories, recursively. A link to a directory is listed and not followed."""
    for parent, directory_names, file_names in os.walk(directory):
        yield from (Path(parent, name) for name in file_names)
        yield from (Path(parent, name) for name in directory_names if Path(parent, name).is_symlink())


def find_installed_files(library_directory: Path) -> dict[str, Path]:
    """The keys are paths in GKE's layout, whatever the layout found, so that two machines can be compared."""
    root = library_directory.parent
    if (root.name, library_directory.name) == ("nvidia", "lib64"):
        return {str(path.relative_to(root)): path for path in list_files(root)}
    # The driver shares these directories with other software.
    candidates = {f"lib64/{path.name}": path for path in library_directory.iterdir() if not path.is_dir()}
    for name in ["nvidia", "vdpau", "gbm"]:
        for path in list_files(library_directory / name):
            candidates[f"lib64/{path.relative_to(library_directory)}"] = path
    if nvidia_smi := shutil.which("nvidia-smi"):
        candidates |= {f"bin/{path.name}": path for path in Path(nvidia_smi).parent.iterdir()}
    for prefix, parent in SYSTEM_DATA_DIRECTORIES.items():
        for name in DATA_SUBDIRECTORIES:
            candidates |= {f"{prefix}/{path.relative_to(parent)}": path for path in list_files(Path(parent, name))}
    candidates |= {str(path.relative_to("/lib")): path for path in Path("/lib/firmware/nvidia").glob("*/gsp*.bin")}
    return {key: path for key, path in candidates.items() if DRIVER_FILE_NAME.search(key)}


def describe_installed_files(library_directory: Path) -> dict[str, object]:
    return {key: describe_file(path) for key, path in find_installed_files(library_directory).items()}


def read_proc_files(proc: Path) -> dict[str, list[str]]:
    """Returns the lines of each file, by its path below `proc`."""
    files = {"devices": [line for line in (proc / "devices").read_text().splitlines() if "nvidia" in line]}
    for directory in proc.glob("driver/nvidia*"):
        for path in list_files(directory) if directory.is_dir() else [directory]:
            key = str(path.relative_to(proc))
            try:
                files[key] = path.read_text(errors="replace").splitlines() if READABLE_PROC_FILE.fullmatch(key) else []
            except OSError as error:
                files[key] = [f"<{error.strerror}>"]
    return files


def describe_device_nodes(dev: Path) -> dict[str, object]:
    nodes: dict[str, object] = {}
    for pattern in ["nvidia*", "nvidia*/*", "dri/card*", "dri/renderD*", "gdrdrv"]:
        for path in filter(Path.is_char_device, dev.glob(pattern)):
            status = path.stat()
            nodes[str(path.relative_to(dev))] = {
                "major": os.major(status.st_rdev),
                "minor": os.minor(status.st_rdev),
                "mode": stat.filemode(status.st_mode),
            }
    return nodes
