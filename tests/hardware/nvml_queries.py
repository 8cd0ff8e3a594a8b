"""The NVML calls of a recording. record.py runs each session in a new process: `nvml_queries.py SESSION`."""

import contextlib
import os
import sys
from ctypes import c_uint32, c_uint64, c_void_p, create_string_buffer
from pathlib import Path

import nvml_structs as structs
from nvml_library import Library, print_entry
from nvml_structs import create_versioned

# By session. "default" calls nvmlInit_v2, which takes no flags.
INIT_FLAGS = {"default": None, "no-gpus": 1, "no-attach": 2}
XID_EVENT = 0x8
BUFFER_LENGTH = 96
# Each range includes the first invalid index of CUDA 13's nvml.h.
GPU_PROFILE_INDICES = range(19)
COMPUTE_PROFILE_INDICES = range(10)
NVLINK_INDICES = range(37)
# Queried even if no profile query returns them, as may happen with MIG off. No profile has the last.
COMMON_PROFILE_IDS = {0, 5, 9, 14, 15, 19, 20, 999}
# The NVLink count, remapped rows, the NVSwitch link count, the reset states and the recovery action.
FIELD_IDS = [91, 142, 143, 144, 145, 147, 226, 227, 230]
# Each of these follows "nvmlDeviceGet".
INTEGER_QUERIES = """Index MinorNumber Brand Architecture PersistenceMode ComputeMode VirtualizationMode HostVgpuMode
    NumaNodeId ModuleId MultiGpuBoard C2cModeInfoV MaxMigDeviceCount RetiredPagesPendingStatus PowerUsage
    PowerManagementLimit PerformanceState NumGpuCores MaxPcieLinkGeneration MaxPcieLinkWidth DisplayMode
    GpuInstanceId ComputeInstanceId"""
INTEGER_PAIR_QUERIES = "CudaComputeCapability MigMode EccMode GspFirmwareMode"
STRING_QUERIES = "Name UUID VbiosVersion"
PROCESS_QUERIES = """ComputeRunningProcesses ComputeRunningProcesses_v2 ComputeRunningProcesses_v3
    GraphicsRunningProcesses_v3 MPSComputeRunningProcesses_v3"""


def record_descriptors(key: str) -> None:
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        # The descriptor of the listing itself is closed by now.
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    print_entry("descriptors", key, sorted(target for target in targets if target.startswith("/dev/nvidia")))


def record_library_path() -> None:
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        if "/libnvidia-ml.so" in mapping:
            print_entry("paths", "library", mapping[mapping.index("/") :])


def query_system(nvml: Library) -> None:
    for name in ["DriverVersion", "NVMLVersion"]:
        nvml.query("system", f"nvmlSystemGet{name}", create_string_buffer(BUFFER_LENGTH), BUFFER_LENGTH)
    for name in ["CudaDriverVersion", "CudaDriverVersion_v2"]:
        nvml.query("system", f"nvmlSystemGet{name}", c_uint32())
    nvml.query_handle("system unknown", "nvmlDeviceGetHandleByUUID", b"GPU-00000000-0000-0000-0000-000000000000")
    nvml.query_handle("system unknown", "nvmlDeviceGetHandleByPciBusId_v2", b"ffff:ff:00.0")


def query_device(nvml: Library, scope: str, device: c_void_p) -> None:
    """`device` is a GPU or a MIG device."""
    for name in INTEGER_QUERIES.split():
        nvml.query(scope, f"nvmlDeviceGet{name}", device, c_uint32())
    for name in INTEGER_PAIR_QUERIES.split():
        nvml.query(scope, f"nvmlDeviceGet{name}", device, c_uint32(), c_uint32())
    for name in STRING_QUERIES.split():
        nvml.query(scope, f"nvmlDeviceGet{name}", device, create_string_buffer(BUFFER_LENGTH), BUFFER_LENGTH)
    # With no buffer, these return only a count, so no process ID is read.
    for name in PROCESS_QUERIES.split():
        nvml.query(scope, f"nvmlDeviceGet{name}", device, c_uint32(), None)
    nvml.query(scope, "nvmlDeviceGetProcessUtilization", device, None, c_uint32(), c_void_p(0))
    nvml.query(scope, "nvmlDeviceIsMigDeviceHandle", device, c_uint32())
    nvml.query_handle(scope, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", device)
    nvml.query(scope, "nvmlDeviceGetTemperature", device, 0, c_uint32())
    for name, output in {
        "MemoryInfo": structs.Memory(),
        "MemoryInfo_v2": create_versioned(structs.MemoryV2, 2),
        "BAR1MemoryInfo": structs.Bar1Memory(),
        "UtilizationRates": structs.Utilization(),
        "AddressingMode": create_versioned(structs.AddressingMode, 1),
        "Attributes_v2": structs.Attributes(),
        "PciInfo_v3": structs.PciInfo(),
    }.items():
        nvml.query(scope, f"nvmlDeviceGet{name}", device, output)
    uuid = create_string_buffer(BUFFER_LENGTH)
    if nvml.query(scope, "nvmlDeviceGetUUID", device, uuid, BUFFER_LENGTH):
        nvml.query_handle(scope, "nvmlDeviceGetHandleByUUID", uuid.value)


def query_health(nvml: Library, scope: str, gpu: c_void_p) -> None:
    nvml.query(scope, "nvmlDeviceValidateInforom", gpu)
    nvml.query(scope, "nvmlDeviceGetRemappedRows", gpu, *(c_uint32() for _ in range(4)))
    nvml.query(scope, "nvmlDeviceGetRepairStatus", gpu, create_versioned(structs.RepairStatus, 1))
    for error_type in range(2):
        for counter_type in range(2):
            nvml.query(scope, "nvmlDeviceGetTotalEccErrors", gpu, error_type, counter_type, c_uint64())
    for field_id in FIELD_IDS:
        nvml.query(f"{scope} field{field_id}", "nvmlDeviceGetFieldValues", gpu, 1, structs.FieldValue(field_id))
    pci = structs.PciInfo()
    if nvml.query(scope, "nvmlDeviceGetPciInfo_v3", gpu, pci):
        nvml.query(scope, "nvmlDeviceQueryDrainState", pci, c_uint32())
        nvml.query_handle(scope, "nvmlDeviceGetHandleByPciBusId_v2", pci.busId)
    nvml.query(scope, "nvmlDeviceGetSupportedEventTypes", gpu, c_uint64())
    if event_set := nvml.query_handle(scope, "nvmlEventSetCreate"):
        # A c_void_p is passed as 64 bits, which the mask needs.
        nvml.query(scope, "nvmlDeviceRegisterEvents", gpu, c_void_p(XID_EVENT), event_set)
        nvml.query(scope, "nvmlEventSetWait_v2", event_set, structs.EventData(), 10)
        nvml.query(scope, "nvmlEventSetFree", event_set)


def query_fabric(nvml: Library, scope: str, gpu: c_void_p) -> None:
    nvml.query(scope, "nvmlDeviceGetGpuFabricInfo", gpu, structs.FabricInfo())
    for version, struct_type in {2: structs.FabricInfoV2, 3: structs.FabricInfoV3}.items():
        nvml.query(f"{scope} v{version}", "nvmlDeviceGetGpuFabricInfoV", gpu, create_versioned(struct_type, version))
    for link in NVLINK_INDICES:
        nvml.query(scope, "nvmlDeviceGetNvLinkState", gpu, link, c_uint32())
        nvml.query(scope, "nvmlDeviceGetNvLinkRemoteDeviceType", gpu, link, c_uint32())
        nvml.query(scope, "nvmlDeviceGetNvLinkRemotePciInfo_v2", gpu, link, structs.PciInfo())


def query_mig(nvml: Library, scope: str, gpu: c_void_p) -> None:
    profile_ids = set(COMMON_PROFILE_IDS)
    for index in GPU_PROFILE_INDICES:
        profile = structs.ProfileInfo()
        if nvml.query(scope, "nvmlDeviceGetGpuInstanceProfileInfo", gpu, index, profile):
            profile_ids.add(profile.id)
        for version, struct_type in {2: structs.ProfileInfoV2, 3: structs.ProfileInfoV3}.items():
            profile = create_versioned(struct_type, version)
            if nvml.query(f"{scope} v{version}", "nvmlDeviceGetGpuInstanceProfileInfoV", gpu, index, profile):
                profile_ids.add(profile.id)
    for profile_id in sorted(profile_ids):
        query_profile(nvml, scope, gpu, profile_id)
    for index in range(8):
        if device := nvml.query_handle(scope, "nvmlDeviceGetMigDeviceHandleByIndex", gpu, index):
            query_device(nvml, f"{scope} mig{index}", device)


def query_profile(nvml: Library, scope: str, gpu: c_void_p, profile_id: int) -> None:
    function_name = "nvmlDeviceGetGpuInstancePossiblePlacements_v2"
    nvml.query(f"{scope} no-buffer", function_name, gpu, profile_id, None, c_uint32())
    nvml.query(scope, function_name, gpu, profile_id, (structs.Placement * 64)(), c_uint32(64))
    nvml.query(scope, "nvmlDeviceGetGpuInstanceRemainingCapacity", gpu, profile_id, c_uint32())
    profile = create_versioned(structs.ProfileInfoV2, 2)
    nvml.query(scope, "nvmlDeviceGetGpuInstanceProfileInfoByIdV", gpu, profile_id, profile)
    instances = (c_void_p * 64)()
    instance_count = c_uint32()
    if nvml.query(scope, "nvmlDeviceGetGpuInstances", gpu, profile_id, instances, instance_count):
        for index in range(instance_count.value):
            query_gpu_instance(nvml, f"{scope} profile{profile_id} gi{index}", c_void_p(instances[index]))


def query_gpu_instance(nvml: Library, scope: str, instance: c_void_p) -> None:
    nvml.query(scope, "nvmlGpuInstanceGetInfo", instance, structs.GpuInstanceInfo())
    for profile_index in COMPUTE_PROFILE_INDICES:
        profile = structs.ComputeProfileInfo()
        handles = (c_void_p * 64)()
        count = c_uint32()
        if nvml.query(scope, "nvmlGpuInstanceGetComputeInstanceProfileInfo", instance, profile_index, 0, profile):
            nvml.query(scope, "nvmlGpuInstanceGetComputeInstances", instance, profile.id, handles, count)
        for index in range(count.value):
            info = structs.ComputeInstanceInfo()
            nvml.query(
                f"{scope} ci{profile.id}.{index}", "nvmlComputeInstanceGetInfo_v2", c_void_p(handles[index]), info
            )


def run_session(session: str) -> None:
    nvml = Library()
    record_library_path()
    flags = INIT_FLAGS[session]
    if flags is None:
        is_initialized = nvml.query(session, "nvmlInit_v2")
    else:
        is_initialized = nvml.query(session, "nvmlInitWithFlags", flags)
    record_descriptors(f"{session} after init")
    if not is_initialized:
        return
    gpu_count = c_uint32()
    nvml.query(session, "nvmlDeviceGetCount_v2", gpu_count)
    record_descriptors(f"{session} after count")
    for index in range(gpu_count.value):
        gpu = nvml.query_handle(session, "nvmlDeviceGetHandleByIndex_v2", index)
        record_descriptors(f"{session} after handle {index}")
        if gpu and flags is None:
            for query_group in [query_device, query_health, query_fabric, query_mig]:
                query_group(nvml, f"gpu{index}", gpu)
        elif gpu:
            nvml.query(f"{session} gpu{index}", "nvmlDeviceGetMemoryInfo", gpu, structs.Memory())
        record_descriptors(f"{session} after queries {index}")
    if flags is None:
        query_system(nvml)
    nvml.query(session, "nvmlShutdown")
    record_descriptors(f"{session} after shutdown")


def run_lookup_session(addresses: list[str]) -> None:
    """Finds each GPU as Kerf does: by PCI address, with no enumeration before it."""
    nvml = Library()
    if not nvml.query("by-address", "nvmlInitWithFlags", INIT_FLAGS["no-attach"]):
        return
    for index, address in enumerate(addresses):
        scope = f"by-address gpu{index}"
        if gpu := nvml.query_handle(scope, "nvmlDeviceGetHandleByPciBusId_v2", address.encode()):
            nvml.query(scope, "nvmlDeviceGetMemoryInfo", gpu, structs.Memory())
        record_descriptors(f"by-address after queries {index}")
    nvml.query("by-address", "nvmlShutdown")


if __name__ == "__main__":
    if sys.argv[1] == "by-address":
        run_lookup_session(sys.argv[2:])
    else:
        run_session(sys.argv[1])
