"""Runs jobs with only what Kerf's CDI spec and hook give a container."""

import json
import os
import sys
import tempfile
from pathlib import Path

from share import BUNDLE_DIRECTORY, MIB, GpuShare, UnlimitedGpu, read_last_line, require

LIMITER = "/usr/lib/kerf/libkerf.so"
COMPAT_DIRECTORY = os.path.realpath("/usr/local/cuda/compat")


def merge_edits(spec):
    """Returns the edits for a container that has every device of `spec`."""
    edits = json.loads(json.dumps(spec["containerEdits"]))
    for device in spec["devices"]:
        edits["deviceNodes"] += device["containerEdits"]["deviceNodes"]
    edits["hiddenPaths"] = [mount["hostPath"] for mount in edits["mounts"]]
    return edits


def add_share(edits, share):
    """Adds what the driver adds for a share. The hook fills in the preload lists."""
    claim = Path(share.directory.name, "claims/check")
    files = {f"/usr/lib/kerf/claims/check/{name}": claim / name for name in ["limits", "ledger"]}
    files |= {
        LIMITER: BUNDLE_DIRECTORY / "libkerf.so",
        "/etc/ld.so.preload": "/dev/null",
        "/etc/ld-nix.so.preload": "/dev/null",
    }
    for path, source in files.items():
        edits["mounts"].append({"hostPath": str(source), "containerPath": path, "options": ["bind"]})
    arguments = edits["hooks"][0]["args"]
    arguments[1] = json.dumps({**json.loads(arguments[1]), "limiter": LIMITER, "hidesOtherGpus": True})


def run_job(uuid, edits, name):
    require(os.geteuid() == 0, "this check needs root, for its mount namespace")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "edits.json").write_text(json.dumps(edits))
        python = [sys.executable, "-B"]
        sandbox = ["unshare", "--mount", *python, BUNDLE_DIRECTORY / "sandbox.py", scratch]
        return json.loads(
            read_last_line(
                UnlimitedGpu(uuid).start_process(*sandbox, *python, BUNDLE_DIRECTORY / "container_jobs.py", name)
            )
        )


def check_driver_is_hidden(uuid, spec):
    edits = merge_edits(spec) | {"mounts": [], "hooks": []}
    require(not run_job(uuid, edits, "can_load_nvml"), "NVML loads without the spec's mounts")
    return "NVML does not load without the spec"


def check_job(uuid, spec, name, limit_mib=None):
    edits = merge_edits(spec)
    share = limit_mib and GpuShare(uuid, limit_mib)
    if share:
        add_share(edits, share)
    result = run_job(uuid, edits, name)
    require(result["is_correct"], "the result is wrong")
    mounted = {os.path.realpath(Path(mount["containerPath"]).parent) for mount in edits["mounts"]}
    directories = {str(Path(path).parent) for path in result["libraries"]}
    require(directories and directories <= {*mounted, COMPAT_DIRECTORY}, f"it loaded {result['libraries']}")
    require(not share or result["total_bytes"] == limit_mib * MIB, f"the total is {result['total_bytes']}")
    return f"{len(result['libraries'])} driver libraries from {', '.join(sorted(directories))}"
