"""What NVIDIA's DRA driver needs of NVML, /proc and nvidia-smi. The machine is an H100 and a T4."""

import ctypes
import os
import subprocess
import unittest
from pathlib import Path

import pynvml as nv

from nvml import NvmlTestCase, get_program_path, run_gpu_sim

PROC_DRIVER = Path(os.environ["GPU_SIM_DIR"], "kernel/proc/driver")
PROFILE_ID_3G = 9
NO_INSTANCE = 0xFFFFFFFF


def read_fields(path):
    return {name: int(value) for name, value in (line.split(": ") for line in path.read_text().splitlines())}


def run_nvidia_smi(*arguments):
    return subprocess.run([get_program_path("nvidia-smi"), *arguments], capture_output=True, text=True, check=False)


class DraDriver(NvmlTestCase):
    def create_gpu_instance(self):
        run_gpu_sim("mig", "0", "on")
        self.addCleanup(run_gpu_sim, "mig", "0", "off")
        placement = nv.c_nvmlGpuInstancePlacement_t(4, 4)
        return nv.nvmlDeviceCreateGpuInstanceWithPlacement(self.gpus[0], PROFILE_ID_3G, ctypes.byref(placement))

    def create_compute_instance(self, gpu_instance):
        return nv.nvmlGpuInstanceCreateComputeInstance(gpu_instance, nv.NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE)

    def test_placements_are_counted_without_a_buffer_and_count_is_only_an_output(self):
        count = ctypes.c_uint(0)
        nv.nvmlDeviceGetGpuInstancePossiblePlacements(self.gpus[0], PROFILE_ID_3G, None, ctypes.byref(count))
        self.assertEqual(count.value, 2)
        placements = (nv.c_nvmlGpuInstancePlacement_t * 2)()
        count.value = 0
        nv.nvmlDeviceGetGpuInstancePossiblePlacements(self.gpus[0], PROFILE_ID_3G, placements, ctypes.byref(count))
        self.assertEqual([(placement.start, placement.size) for placement in placements], [(0, 4), (4, 4)])

    def test_mig_devices_are_not_found_rather_than_unsupported_with_mig_off(self):
        self.assert_nvml_error(nv.NVML_ERROR_NOT_FOUND, nv.nvmlDeviceGetMigDeviceHandleByIndex, self.gpus[0], 0)

    def test_instances_are_found_by_id_only_while_they_exist(self):
        gpu = self.gpus[0]
        self.assert_nvml_error(nv.NVML_ERROR_NOT_SUPPORTED, nv.nvmlDeviceGetGpuInstanceById, gpu, 0)
        instance_id = nv.nvmlGpuInstanceGetInfo(self.create_gpu_instance()).id
        gpu_instance = nv.nvmlDeviceGetGpuInstanceById(gpu, instance_id)
        self.assertEqual(nv.nvmlGpuInstanceGetInfo(gpu_instance).placement.start, 4)
        self.assert_nvml_error(nv.NVML_ERROR_NOT_FOUND, nv.nvmlGpuInstanceGetComputeInstanceById, gpu_instance, 0)
        compute_id = nv.nvmlComputeInstanceGetInfo(self.create_compute_instance(gpu_instance)).id
        self.assert_nvml_error(
            nv.NVML_ERROR_NOT_FOUND, nv.nvmlGpuInstanceGetComputeInstanceById, gpu_instance, compute_id + 1
        )
        nv.nvmlComputeInstanceDestroy(nv.nvmlGpuInstanceGetComputeInstanceById(gpu_instance, compute_id))
        nv.nvmlGpuInstanceDestroy(gpu_instance)
        self.assert_nvml_error(nv.NVML_ERROR_NOT_FOUND, nv.nvmlDeviceGetGpuInstanceById, gpu, instance_id)

    def test_mig_device_reports_its_instance_ids_and_parent(self):
        gpu_instance = self.create_gpu_instance()
        compute_instance = self.create_compute_instance(gpu_instance)
        uuid = nv.nvmlDeviceGetUUID(nv.nvmlDeviceGetMigDeviceHandleByIndex(self.gpus[0], 0))
        device = nv.nvmlDeviceGetHandleByUUID(uuid)
        self.assertEqual(nv.nvmlDeviceGetGpuInstanceId(device), nv.nvmlGpuInstanceGetInfo(gpu_instance).id)
        self.assertEqual(nv.nvmlDeviceGetComputeInstanceId(device), nv.nvmlComputeInstanceGetInfo(compute_instance).id)
        parent = nv.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
        self.assertEqual(nv.nvmlDeviceGetUUID(parent), nv.nvmlDeviceGetUUID(self.gpus[0]))
        attributes = nv.nvmlDeviceGetAttributes(device)
        self.assertEqual((attributes.gpuInstanceSliceCount, attributes.memorySizeMB), (3, 40448))
        self.assert_nvml_error(nv.NVML_ERROR_NOT_SUPPORTED, nv.nvmlDeviceGetAttributes, parent)
        self.assert_nvml_error(nv.NVML_ERROR_NOT_FOUND, nv.nvmlDeviceGetHandleByUUID, "MIG-0")

    def test_an_instance_has_capability_files_while_it_exists(self):
        gpu_minor = nv.nvmlDeviceGetMinorNumber(self.gpus[0])
        gpu_instance = self.create_gpu_instance()
        instance_id = nv.nvmlGpuInstanceGetInfo(gpu_instance).id
        directory = PROC_DRIVER / f"nvidia/capabilities/gpu{gpu_minor}/mig/gi{instance_id}"
        self.assertEqual(os.listdir(directory), ["access"])
        compute_instance = self.create_compute_instance(gpu_instance)
        minors = dict(line.split() for line in (PROC_DRIVER / "nvidia-caps/mig-minors").read_text().splitlines())
        for name in ["access", "ci0/access"]:
            minor = int(minors[f"gpu{gpu_minor}/gi{instance_id}/{name}"])
            expected = {"DeviceFileMinor": minor, "DeviceFileMode": 0o444, "DeviceFileModify": 1}
            self.assertEqual(read_fields(directory / name), expected)
        # The kernel module numbers its whole table in order, from 1.
        self.assertEqual(list(map(int, minors.values())), list(range(1, 3 + 32 * 15 * 9)))
        nv.nvmlComputeInstanceDestroy(compute_instance)
        self.assertEqual(os.listdir(directory), ["access"])
        nv.nvmlGpuInstanceDestroy(gpu_instance)
        self.assertFalse(directory.exists())

    def test_xid_event_has_both_instance_ids_or_neither(self):
        gpu_instance = self.create_gpu_instance()
        compute_id = nv.nvmlComputeInstanceGetInfo(self.create_compute_instance(gpu_instance)).id
        event_set = nv.nvmlEventSetCreate()
        self.addCleanup(nv.nvmlEventSetFree, event_set)
        nv.nvmlDeviceRegisterEvents(self.gpus[0], nv.nvmlEventTypeXidCriticalError, event_set)
        run_gpu_sim("fault", "0", "xid:13", "--slot", "4")
        run_gpu_sim("fault", "0", "xid:13")
        events = [nv.nvmlEventSetWait(event_set, 0) for _ in range(2)]
        self.assertEqual(
            [(event.gpuInstanceId, event.computeInstanceId) for event in events],
            [(nv.nvmlGpuInstanceGetInfo(gpu_instance).id, compute_id), (NO_INSTANCE, NO_INSTANCE)],
        )

    def test_only_a_gpu_on_a_baseboard_has_a_module_id(self):
        self.assertEqual([nv.nvmlDeviceGetModuleId(gpu) for gpu in self.gpus], [1, 0])

    def test_nvidia_smi_prints_its_version_and_accepts_the_default_compute_mode(self):
        version = run_nvidia_smi("--version")
        self.assertEqual(version.returncode, 0)
        self.assertIn(nv.nvmlSystemGetDriverVersion(), version.stdout)
        uuid = nv.nvmlDeviceGetUUID(self.gpus[1])
        for gpu_id, mode, exit_code in [(uuid, "DEFAULT", 0), (uuid, "EXCLUSIVE_PROCESS", 3), ("GPU-0", "DEFAULT", 6)]:
            self.assertEqual(run_nvidia_smi("-i", gpu_id, "-c", mode).returncode, exit_code)


if __name__ == "__main__":
    unittest.main()
