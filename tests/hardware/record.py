"""Saves this machine's NVML answers, call times and driver files as JSON. It changes no setting of a GPU."""

import argparse
import json
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from driver_files import describe_device_nodes, describe_installed_files, read_proc_files
from nvml_queries import INIT_FLAGS
from redaction import redact_json

FORMAT_VERSION = 1
TIMEOUT_SECONDS = 60.0


class RecordingError(Exception):
    pass


def run_session(arguments: list[str], recording: dict[str, Any], deadline: float) -> None:
    """Adds the entries that one process of nvml_queries.py prints to `recording`, even if that process fails."""
    command = [sys.executable, "-B", str(Path(__file__).with_name("nvml_queries.py")), *arguments]
    try:
        process = subprocess.run(command, capture_output=True, timeout=deadline - time.monotonic(), check=False)
        output = process.stdout
        if process.returncode != 0:
            last_line = "".join(process.stderr.decode(errors="replace").splitlines()[-1:])
            recording["errors"][arguments[0]] = f"exit status {process.returncode}: {last_line}"
    except subprocess.TimeoutExpired as timeout:
        output = timeout.stdout or b""
        recording["errors"][arguments[0]] = "timed out"
    for line in output.splitlines():
        # NVML prints its own warnings to the same stream.
        if line.startswith(b'["') and line.endswith(b"]"):
            section, key, value = json.loads(line)
            recording[section][key] = value


def create_recording(proc: Path, timeout_seconds: float) -> dict[str, Any]:
    deadline = time.monotonic() + timeout_seconds
    recording: dict[str, Any] = {"format": FORMAT_VERSION, "architecture": platform.machine()}
    recording |= {section: {} for section in ["errors", "paths", "calls", "descriptors"]}
    # Before any session, because NVML creates the device nodes that it misses.
    recording["nodes"] = describe_device_nodes(Path("/dev"))
    recording["proc"] = read_proc_files(proc)
    gpu_addresses = sorted(path.name for path in proc.glob("driver/nvidia/gpus/*"))
    for session in INIT_FLAGS:
        run_session([session], recording, deadline)
    run_session(["by-address", *gpu_addresses], recording, deadline)
    library_path = recording.pop("paths").get("library")
    recording["files"] = describe_installed_files(Path(library_path).parent) if library_path else {}
    redacted: dict[str, Any] = redact_json(recording, gpu_addresses)
    return redacted


def save_recording(output_path: Path, proc: Path = Path("/proc"), timeout_seconds: float = TIMEOUT_SECONDS) -> str:
    """Returns a summary. If NVML fails, crashes or hangs, this saves the rest and raises RecordingError."""
    recording = create_recording(proc, timeout_seconds)
    output_path.write_text(json.dumps(recording, indent=1, sort_keys=True) + "\n")
    calls = recording["calls"]
    problems = [f"session {session}: {error}" for session, error in recording["errors"].items()]
    problems += [f"{key} did not return" for key, answer in calls.items() if answer["code"] == "no return"]
    if init_code := calls.get("default nvmlInit_v2()", {}).get("code"):
        problems.append(f"nvmlInit_v2 failed with code {init_code}")
    if problems:
        raise RecordingError(f"{output_path} is incomplete: {'; '.join(problems)}")
    return f"{len(calls)} calls and {len(recording['files'])} files in {output_path}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--proc", type=Path, default=Path("/proc"), help="where procfs is mounted")
    parser.add_argument("--timeout", type=float, default=TIMEOUT_SECONDS, help="for all NVML calls, in seconds")
    arguments = parser.parse_args()
    try:
        print(save_recording(arguments.output_path, arguments.proc, arguments.timeout))
    except (RecordingError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
