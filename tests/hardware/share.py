"""Runs programs on the GPU as a container would, with a share or without."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUNDLE_DIRECTORY = Path(__file__).resolve().parent
MIB = 1 << 20
USAGE_BLOCK_BYTES = 32 << 10
# All checks together end within eight minutes, even if some hang.
DEADLINE = time.monotonic() + 460


class CheckError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise CheckError(message)


class UnlimitedGpu:
    """The whole GPU, without the limiter."""

    def __init__(self, uuid):
        self.environment = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid}
        self.environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)

    def start_process(self, *command, **variables):
        require(time.monotonic() < DEADLINE, "the deadline for all checks has passed")
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env={**self.environment, **variables}, stdout=pipe, stderr=pipe, text=True)

    def start_probe(self, arguments):
        return self.start_process(BUNDLE_DIRECTORY / "gpu-probe", *arguments.split())

    def run_job(self, name, **variables):
        """Runs a function of jobs.py, and returns its result."""
        return json.loads(
            read_last_line(self.start_process(sys.executable, "-B", BUNDLE_DIRECTORY / "jobs.py", name, **variables))
        )


class GpuShare(UnlimitedGpu):
    def __init__(self, uuid, memory_mib, cores=0):
        super().__init__(uuid)
        self.directory = tempfile.TemporaryDirectory()
        library = Path(self.directory.name, "libkerf.so")
        claim = Path(self.directory.name, "claims/check")
        library.symlink_to(BUNDLE_DIRECTORY / "libkerf.so")
        claim.mkdir(parents=True)
        (claim / "limits").write_text(f"{uuid} memory={memory_mib * MIB} cores={cores}\n")
        (claim / "ledger").write_bytes(bytes(USAGE_BLOCK_BYTES))
        self.environment["LD_PRELOAD"] = str(library)


def read_last_line(process):
    """Returns the last line of stdout. An error message from the limiter raises CheckError."""
    return read_output(process).splitlines()[-1]


def read_output(process):
    try:
        output, stderr = process.communicate(timeout=min(90, DEADLINE - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.kill()
        raise CheckError("timed out") from None
    limiter_error = re.search("^kerf: .*", stderr, re.MULTILINE)
    require(not limiter_error, limiter_error and limiter_error[0])
    require(process.returncode == 0, f"exit status {process.returncode}: {' '.join(stderr.splitlines()[-2:])}")
    return output


def read_used_percent(probe):
    return float(re.search(r"used ([\d.]+)%", read_last_line(probe))[1])
