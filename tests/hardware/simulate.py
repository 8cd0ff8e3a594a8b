"""Records a simulated machine with the GPUs, driver version and MIG layout of a recording, and prints the differences."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from differences import Recording, find_differences
from record import FORMAT_VERSION, RecordingError

# The simulator's device nodes go into a private /dev. $1 is an empty directory, and the rest is the command to run.
PRIVATE_DEV_SCRIPT = """
mount -t tmpfs -o mode=755 dev "$1"
cp -a /dev/null /dev/urandom "$1"
gpu-sim install gke --root "$1/.."
mount --bind "$1" /dev
shift
exec "$@"
"""
DRIVER_ROOT = "home/kubernetes/bin/nvidia"


def get_output(recording: Recording, key: str) -> Any:
    """Returns the first output of a call, or None if that call did not succeed."""
    return recording["calls"].get(key, {}).get("outputs", [None])[0]


def require_output(recording: Recording, key: str) -> Any:
    output = get_output(recording, key)
    if output is None:
        raise RecordingError(f"the recording has no answer to {key}")
    return output


class Simulator:
    def __init__(self, binary_directory: Path, root: Path) -> None:
        self.root = root
        self.environment = {
            **os.environ,
            "GPU_SIM_DIR": str(root / "state"),
            "LD_LIBRARY_PATH": str(root / DRIVER_ROOT / "lib64"),
            "PATH": f"{binary_directory}:{os.environ['PATH']}",
        }

    def run_command(self, *command: object) -> str:
        words = list(map(str, command))
        process = subprocess.run(words, env=self.environment, capture_output=True, text=True, check=False)
        if process.returncode != 0:
            raise RecordingError(f"{' '.join(words[:4])} failed: {process.stderr.strip()}")
        return process.stdout

    def find_models(self, recording: Recording) -> str:
        """Returns the argument of `gpu-sim create`."""
        keys_by_name = {}
        for line in self.run_command("gpu-sim", "models").splitlines():
            key, name = line.split(maxsplit=1)
            keys_by_name[name] = key
        keys = []
        for index in range(require_output(recording, "default nvmlDeviceGetCount_v2()")):
            name = require_output(recording, f"gpu{index} nvmlDeviceGetName(96)")
            if name not in keys_by_name:
                raise RecordingError(f"no simulated model is named {name!r}; choose the closest with --gpus")
            keys.append(keys_by_name[name])
        return ",".join(keys)

    def copy_mig_layout(self, recording: Recording, gpu_index: int) -> None:
        scope = f"gpu{gpu_index}"
        if get_output(recording, f"{scope} nvmlDeviceGetMigMode()") != 1:
            return
        self.run_command("gpu-sim", "mig", gpu_index, "on")
        keys = [key for key in recording["calls"] if key.startswith(f"{scope} ")]
        profiles = [get_output(recording, key) for key in keys if "nvmlDeviceGetGpuInstanceProfileInfoV(" in key]
        names_by_id = {profile["id"]: profile["name"].removeprefix("MIG ") for profile in profiles if profile}
        for instance in [get_output(recording, key) for key in keys if key.endswith(" nvmlGpuInstanceGetInfo()")]:
            if instance and instance["profileId"] in names_by_id:
                name = names_by_id[instance["profileId"]]
                self.run_command("gpu-sim", "partition", gpu_index, name, instance["start"])

    def record_like(self, recording: Recording, gpus: str | None, has_device_nodes: bool) -> Recording:
        guard_flags = [] if has_device_nodes else ["--unguarded"]
        self.run_command("gpu-sim", "create", gpus or self.find_models(recording), *guard_flags)
        self.run_command("gpu-sim", "load", require_output(recording, "system nvmlSystemGetDriverVersion(96)"))
        for index in range(require_output(recording, "default nvmlDeviceGetCount_v2()")):
            self.copy_mig_layout(recording, index)
        output_path = self.root / "recording.json"
        record_script = Path(__file__).with_name("record.py")
        command = [sys.executable, "-B", record_script, output_path, "--proc", self.root / "state/kernel/proc"]
        if has_device_nodes:
            dev = self.root / "dev"
            dev.mkdir()
            self.run_command("unshare", "--mount", "sh", "-ec", PRIVATE_DEV_SCRIPT, "sh", dev, *command)
        else:
            self.run_command("gpu-sim", "install", "gke", "--root", self.root)
            self.run_command(*command)
        return read_recording(output_path)


def read_recording(path: Path) -> Recording:
    try:
        recording = json.loads(path.read_bytes())
    except ValueError as error:
        raise RecordingError(f"{path} is not JSON: {error}") from error
    if not isinstance(recording, dict) or recording.get("format") != FORMAT_VERSION:
        raise RecordingError(f"{path} is not a recording in format {FORMAT_VERSION}")
    return recording


def main() -> int:
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--gpus", help="the models to simulate, such as h100:2; by default those of the recording")
    parser.add_argument("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    has_device_nodes = os.geteuid() == 0
    try:
        real = read_recording(arguments.recording)
        with tempfile.TemporaryDirectory() as root:
            simulated = Simulator(arguments.binaries, Path(root)).record_like(real, arguments.gpus, has_device_nodes)
    except (RecordingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    differences = find_differences(real, simulated)
    if not has_device_nodes:
        print("Device nodes and descriptors are not compared: simulating them needs root.")
        del differences["nodes"], differences["descriptors"]
    for section, lines in differences.items():
        print(f"{section}: {len(lines) or 'no'} differences", *lines, sep="\n  ")
    # Times depend on the load of both machines.
    return int(any(lines for section, lines in differences.items() if section != "times"))


if __name__ == "__main__":
    sys.exit(main())
