"""The structs of `nvml.h` that a recording reads."""

import ctypes
from ctypes import c_char, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any


def define_struct(name: str, *groups: tuple[Any, str]) -> type[ctypes.Structure]:
    """Each group is a C type and the space-separated names of consecutive fields of that type."""
    fields = [(field, c_type) for c_type, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def create_versioned(struct_type: type[ctypes.Structure], version: int) -> ctypes.Structure:
    """Sets the `version` field as NVML_STRUCT_VERSION does."""
    return struct_type(version=ctypes.sizeof(struct_type) | version << 24)


ENGINES = "multiprocessorCount copyEngineCount decoderCount encoderCount jpegCount ofaCount"
SHARED_ENGINES = (
    "multiprocessorCount sharedCopyEngineCount sharedDecoderCount sharedEncoderCount sharedJpegCount sharedOfaCount"
)

PciInfo = define_struct(
    "PciInfo",
    (c_char * 16, "busIdLegacy"),
    (c_uint32, "domain bus device pciDeviceId pciSubSystemId"),
    (c_char * 32, "busId"),
)
Memory = define_struct("Memory", (c_uint64, "total free used"))
MemoryV2 = define_struct("MemoryV2", (c_uint32, "version"), (c_uint64, "total reserved free used"))
Bar1Memory = define_struct("Bar1Memory", (c_uint64, "total free used"))
Utilization = define_struct("Utilization", (c_uint32, "gpu memory"))
AddressingMode = define_struct("AddressingMode", (c_uint32, "version value"))
RepairStatus = define_struct("RepairStatus", (c_uint32, "version bChannelRepairPending bTpcRepairPending"))
Attributes = define_struct(
    "Attributes",
    (c_uint32, f"{SHARED_ENGINES} gpuInstanceSliceCount computeInstanceSliceCount"),
    (c_uint64, "memorySizeMB"),
)
FieldValue = define_struct(
    "FieldValue",
    (c_uint32, "fieldId scopeId"),
    (c_int64, "timestamp latencyUsec"),
    (c_uint32, "valueType nvmlReturn"),
    (c_uint64, "value"),
)
EventData = define_struct(
    "EventData",
    (c_void_p, "device"),
    (c_uint64, "eventType eventData"),
    (c_uint32, "gpuInstanceId computeInstanceId"),
)

FABRIC_FIELDS = ((c_uint8 * 16, "clusterUuid"), (c_uint32, "status cliqueId"), (c_uint8, "state"))
FabricInfo = define_struct("FabricInfo", *FABRIC_FIELDS)
FabricInfoV2 = define_struct("FabricInfoV2", (c_uint32, "version"), *FABRIC_FIELDS, (c_uint32, "healthMask"))
FabricInfoV3 = define_struct(
    "FabricInfoV3", (c_uint32, "version"), *FABRIC_FIELDS, (c_uint32, "healthMask"), (c_uint8, "healthSummary")
)

Placement = define_struct("Placement", (c_uint32, "start size"))
ProfileInfo = define_struct(
    "ProfileInfo", (c_uint32, f"id isP2pSupported sliceCount instanceCount {ENGINES}"), (c_uint64, "memorySizeMB")
)
ProfileInfoV2 = define_struct(
    "ProfileInfoV2",
    (c_uint32, f"version id isP2pSupported sliceCount instanceCount {ENGINES}"),
    (c_uint64, "memorySizeMB"),
    (c_char * 96, "name"),
)
ProfileInfoV3 = define_struct(
    "ProfileInfoV3",
    (c_uint32, f"version id sliceCount instanceCount {ENGINES}"),
    (c_uint64, "memorySizeMB"),
    (c_char * 96, "name"),
    (c_uint32, "capabilities"),
)
GpuInstanceInfo = define_struct("GpuInstanceInfo", (c_void_p, "device"), (c_uint32, "id profileId start size"))
ComputeProfileInfo = define_struct("ComputeProfileInfo", (c_uint32, f"id sliceCount instanceCount {SHARED_ENGINES}"))
ComputeInstanceInfo = define_struct(
    "ComputeInstanceInfo", (c_void_p, "device gpuInstance"), (c_uint32, "id profileId start size")
)
