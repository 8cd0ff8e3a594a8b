"""Checks Kerf against a real GPU, and prints a table. It changes no setting of the GPU."""

import json
import os
import stat
import sys
import tempfile
from pathlib import Path

from containers import check_driver_is_hidden, check_job
from record import save_recording
from share import (
    BUNDLE_DIRECTORY,
    MIB,
    CheckError,
    GpuShare,
    UnlimitedGpu,
    read_last_line,
    read_output,
    read_used_percent,
    require,
)

LIMIT_MIB = 4096
ALLOCATORS = {"native": "backend:native", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}


def run_command(*command, **variables):
    return read_output(UnlimitedGpu("").start_process(*command, **variables))


def query_nvidia_smi(fields):
    lines = run_command("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()
    return [line.split(", ") for line in lines]


def inspect_driver():
    # Where GKE's device plugin puts the driver inside a container.
    root = [f"--nvidia-driver-root={path.parent}" for path in Path("/usr/local/nvidia").glob("lib64")]
    return json.loads(run_command(BUNDLE_DIRECTORY / "kerf-driver", "inspect", *root))


def check_discovery():
    report = inspect_driver()
    found = {}
    for device in report["devices"]:
        attributes = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
        found[attributes["uuid"]] = (attributes["productName"], device["capacity"]["memory"]["value"])
    for uuid, name, total in query_nvidia_smi("uuid,name,memory.total"):
        require(uuid in found, f"{uuid} was not found; withheld: {report['withheld']}")
        mib = int(found[uuid][1][:-2]) * {"Mi": 1, "Gi": 1024}[found[uuid][1][-2:]]
        require(
            found[uuid][0] == name and 0.9 * int(total) < mib <= int(total), f"{found[uuid]} is not {name}, {total}"
        )
    return ", ".join(f"{name} {memory}" for name, memory in found.values())


def check_cdi_spec():
    spec = inspect_driver()["spec"]
    edits = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
    nodes = [node for edit in edits for node in edit["deviceNodes"] if os.path.exists(node["path"])]
    require(len(nodes) >= 3, f"only {len(nodes)} device nodes were found")
    for node in nodes:
        real = os.stat(node["path"])
        require(stat.S_ISCHR(real.st_mode) and real.st_rdev == os.makedev(node["major"], node["minor"]), f"{node}")
    mounts = spec["containerEdits"]["mounts"]
    with tempfile.TemporaryDirectory() as libraries:
        for mount in mounts:
            require(os.path.exists(mount["hostPath"]), f"{mount['hostPath']} does not exist")
            if Path(mount["containerPath"]).parent.name.endswith("-linux-gnu"):
                Path(libraries, Path(mount["containerPath"]).name).symlink_to(mount["hostPath"])
        gpu = UnlimitedGpu(UUID)
        gpu.environment["LD_LIBRARY_PATH"] = libraries
        unlisted_libraries = set(gpu.run_job("list_compiler_libraries")) - {
            os.path.realpath(mount["hostPath"]) for mount in mounts
        }
    require(not unlisted_libraries, f"CUDA loads libraries that the spec lacks: {unlisted_libraries}")
    return f"{len(nodes)} device nodes, {len(mounts)} mounts"


def run_in_container(check, *arguments):
    return check(UUID, inspect_driver()["spec"], *arguments)


def check_overhead():
    result = GpuShare(UUID, LIMIT_MIB).run_job("measure_context_overhead")
    require(result["total"] == LIMIT_MIB * MIB, f"the total is {result['total']}")
    require(abs(result["charged"] - result["used"]) <= 32 * MIB, f"{result}")
    return f"a context is charged {result['charged'] // MIB} MiB, and took {result['used'] // MIB}"


def check_managed():
    charged = GpuShare(UUID, LIMIT_MIB).run_job("measure_managed_memory") // MIB
    require(1024 <= charged <= 1088, f"1024 MiB was charged as {charged}")
    return f"1024 MiB is charged {charged}"


def check_fork():
    held = UnlimitedGpu(UUID).run_job("measure_memory_after_fork") // MIB
    require(held < 512, f"a forked child keeps {held} MiB of its dead parent's, which the limiter refunds")
    return "a dead process's memory is freed though its child lives"


def check_allocator(setting):
    result = GpuShare(UUID, LIMIT_MIB).run_job("fill_memory", PYTORCH_CUDA_ALLOC_CONF=setting)
    require(result["total"] == LIMIT_MIB * MIB, f"the total is {result['total']}")
    require((LIMIT_MIB - 256) * MIB <= result["used"] <= (LIMIT_MIB + 32) * MIB, f"it took {result['used'] // MIB} MiB")
    require(
        result["refill_count"] >= result["tensor_count"] - 1,
        f"{result['tensor_count']} tensors fitted, and then {result['refill_count']}",
    )
    return f"refused at {result['used'] // MIB} of {LIMIT_MIB} MiB, and recovered"


def check_graph(setting):
    require(
        GpuShare(UUID, LIMIT_MIB, 50).run_job("replay_graph", PYTORCH_CUDA_ALLOC_CONF=setting),
        "a replay gave another result",
    )
    return "captured and replayed under a cap"


def check_compute_limit(arguments, *limits):
    unlimited_percent = read_used_percent(UnlimitedGpu(UUID).start_probe(f"compute 2s {arguments}"))
    shares = [GpuShare(UUID, LIMIT_MIB, cores) for cores in limits]
    probes = [share.start_probe(f"compute 10s {arguments}") for share in shares]
    # The gaps between kernels take the GPU's time too.
    percentages = [100 * read_used_percent(probe) / unlimited_percent for probe in probes]
    summary = " and ".join(f"{percent:.1f}%" for percent in percentages)
    require(all(abs(percent - cores) <= 3 for percent, cores in zip(percentages, limits)), summary)
    return summary


def check_pytorch_compute_limit():
    percent = (
        100
        * GpuShare(UUID, LIMIT_MIB, 30).run_job("measure_matmul_rate")
        / UnlimitedGpu(UUID).run_job("measure_matmul_rate")
    )
    # A GPU that is idle between kernels can run them at a higher clock rate.
    require(27 <= percent <= 38, f"{percent:.1f}% of the throughput")
    return f"{percent:.1f}% of the throughput"


def check_throughput():
    unlimited, limited, capped = (
        gpu.run_job("measure_durations") for gpu in [UnlimitedGpu(UUID), GpuShare(UUID, 8192), GpuShare(UUID, 8192, 99)]
    )
    ratios = {name: (limited[name] / unlimited[name], capped[name] / unlimited[name]) for name in unlimited}
    summary = ", ".join(f"{name} {plain:.2f}x / {cap:.2f}x" for name, (plain, cap) in ratios.items())
    require(all(ratios[name][0] < 1.05 and ratios[name][1] < 1.15 for name in ["small kernels", "matmul"]), summary)
    require(ratios["start"][0] < 1.5 and ratios["allocation"][0] < 1.25, summary)
    return f"time without / with a cap: {summary}"


CHECKS = [
    # First, so that no other check has used the GPU, and its timeout falls within the deadline of the run.
    ("record", "NVML and driver files", save_recording, Path(os.getenv("KERF_RECORDING", "kerf-recording.json"))),
    ("driver", "discovery", check_discovery),
    ("driver", "CDI spec", check_cdi_spec),
    ("container", "driver hidden", run_in_container, check_driver_is_hidden),
    ("container", "driver API", run_in_container, check_job, "run_driver_api"),
    ("container", "driver API, share", run_in_container, check_job, "run_driver_api", LIMIT_MIB),
    ("frameworks", "torch.compile, share", run_in_container, check_job, "run_torch_compile", LIMIT_MIB),
    ("frameworks", "JAX, share", run_in_container, check_job, "run_jax", LIMIT_MIB),
    ("frameworks", "CuPy", run_in_container, check_job, "run_cupy"),
    ("memory", "overhead", check_overhead),
    ("memory", "managed", check_managed),
    ("memory", "fork", check_fork),
    *(("pytorch", f"{name} allocator", check_allocator, setting) for name, setting in ALLOCATORS.items()),
    *(("pytorch", f"graph, {name}", check_graph, ALLOCATORS[name]) for name in ["native", "async"]),
    ("pytorch", "cap of 30", check_pytorch_compute_limit),
    ("pytorch", "throughput", check_throughput),
    ("cap", "10, 20 ms kernels", check_compute_limit, "--kernel 20ms", 10),
    ("cap", "30, 20 us kernels", check_compute_limit, "--kernel 20us", 30),
    ("cap", "50, graphs", check_compute_limit, "--launch graph", 50),
    ("cap", "30 beside 70", check_compute_limit, "--kernel 1ms", 30, 70),
]

groups = {check[0] for check in CHECKS}
if not groups.issuperset(sys.argv[1:]):
    sys.exit(f"the groups are {', '.join(sorted(groups))}")
try:
    UUID, NAME, DRIVER = query_nvidia_smi("uuid,name,driver_version")[0]
    read_last_line(UnlimitedGpu(UUID).start_probe("allocate 1Mi"))
except (CheckError, OSError, IndexError) as failure:
    sys.exit(f"no GPU can be used: {failure}")

print(f"{NAME}, driver {DRIVER}\n")
has_failed = False
for group, name, check, *arguments in CHECKS:
    if group in (sys.argv[1:] or groups):
        try:
            status = "pass"
            detail = check(*arguments)
        except Exception as failure:  # noqa: BLE001 - one broken check must not stop the remaining checks
            status = "FAIL"
            detail = failure
            has_failed = True
        print(f"{group:10} {name:22} {status}  {detail}", flush=True)
sys.exit(has_failed)
