"""nvidia-ml-py against the simulated NVML. main.rs sets up the machine for each class."""

import os
import subprocess
import time
import unittest

import pynvml as nv

MIB = 1 << 20


def get_program_path(program):
    return os.path.join(os.environ["KERF_BUILT"], program)


def run_gpu_sim(*arguments):
    subprocess.run([get_program_path("gpu-sim"), *arguments], check=True)


class NvmlTestCase(unittest.TestCase):
    def setUp(self):
        nv.nvmlInit()
        self.addCleanup(nv.nvmlShutdown)
        self.gpus = [nv.nvmlDeviceGetHandleByIndex(index) for index in range(nv.nvmlDeviceGetCount())]

    def assert_nvml_error(self, expected_code, call, *arguments):
        with self.assertRaises(nv.NVMLError) as caught:
            call(*arguments)
        self.assertEqual(caught.exception.value, expected_code)

    def inject_fault(self, index, kind):
        run_gpu_sim("fault", str(index), kind)
        self.addCleanup(run_gpu_sim, "fault", str(index), "clear")


class CurrentDriver(NvmlTestCase):
    def test_each_model_reports_its_attributes(self):
        def describe_gpu(gpu):
            return (
                nv.nvmlDeviceGetName(gpu),
                nv.nvmlDeviceGetArchitecture(gpu),
                nv.nvmlDeviceGetCudaComputeCapability(gpu),
                nv.nvmlDeviceGetMemoryInfo(gpu).total // MIB,
            )

        self.assertEqual(
            [describe_gpu(gpu) for gpu in self.gpus],
            [
                ("Tesla T4", nv.NVML_DEVICE_ARCH_TURING, (7, 5), 15360),
                ("NVIDIA L4", nv.NVML_DEVICE_ARCH_ADA, (8, 9), 23034),
                ("NVIDIA A30", nv.NVML_DEVICE_ARCH_AMPERE, (8, 0), 24576),
                ("NVIDIA A100-SXM4-40GB", nv.NVML_DEVICE_ARCH_AMPERE, (8, 0), 40960),
                ("NVIDIA A100-SXM4-80GB", nv.NVML_DEVICE_ARCH_AMPERE, (8, 0), 81920),
                ("NVIDIA H100 80GB HBM3", nv.NVML_DEVICE_ARCH_HOPPER, (9, 0), 81559),
                ("NVIDIA H200", nv.NVML_DEVICE_ARCH_HOPPER, (9, 0), 143771),
                ("NVIDIA B200", nv.NVML_DEVICE_ARCH_BLACKWELL, (10, 0), 183359),
            ],
        )
        self.assertEqual(nv.nvmlDeviceGetBrand(self.gpus[5]), nv.NVML_BRAND_NVIDIA)
        self.assertEqual(nv.nvmlDeviceGetAddressingMode(self.gpus[5]), nv.NVML_DEVICE_ADDRESSING_MODE_HMM)
        self.assertEqual((nv.nvmlSystemGetDriverVersion(), nv.nvmlSystemGetCudaDriverVersion()), ("580.105.08", 13000))

    def test_lookups_by_index_uuid_and_bus_id_agree(self):
        for index, gpu in enumerate(self.gpus):
            by_uuid = nv.nvmlDeviceGetHandleByUUID(nv.nvmlDeviceGetUUID(gpu))
            by_bus = nv.nvmlDeviceGetHandleByPciBusId(nv.nvmlDeviceGetPciInfo(gpu).busId)
            self.assertEqual([nv.nvmlDeviceGetIndex(by_uuid), nv.nvmlDeviceGetIndex(by_bus)], [index, index])
        self.assertEqual(nv.nvmlDeviceGetPciInfo(self.gpus[0]).busId, "00000000:1A:00.0")
        self.assertEqual(sorted(map(nv.nvmlDeviceGetMinorNumber, self.gpus)), list(range(8)))

    def test_unmet_preconditions_return_documented_errors(self):
        self.assert_nvml_error(nv.NVML_ERROR_INVALID_ARGUMENT, nv.nvmlDeviceGetHandleByIndex, 8)
        self.assert_nvml_error(nv.NVML_ERROR_NOT_FOUND, nv.nvmlDeviceGetHandleByUUID, "GPU-0")
        self.assert_nvml_error(nv.NVML_ERROR_NOT_SUPPORTED, nv.nvmlDeviceGetMigMode, self.gpus[0])
        self.assertEqual(nv.nvmlDeviceGetMigMode(self.gpus[5]), [0, 0])
        self.assert_nvml_error(nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH, nv.nvmlDeviceGetMemoryInfo, self.gpus[0], 1)
        nv.nvmlShutdown()
        self.assert_nvml_error(nv.NVML_ERROR_UNINITIALIZED, nv.nvmlDeviceGetCount)
        run_gpu_sim("load", "590.1.1")
        self.assert_nvml_error(nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH, nv.nvmlInit)
        run_gpu_sim("unload")
        self.assert_nvml_error(nv.NVML_ERROR_DRIVER_NOT_LOADED, nv.nvmlInit)
        run_gpu_sim("load")
        nv.nvmlInit()

    def test_memory_of_another_process_is_reported_until_it_is_killed(self):
        def get_memory_info():
            return nv.nvmlDeviceGetMemoryInfo(self.gpus[2], nv.nvmlMemory_v2)

        command = [get_program_path("gpu-probe"), "allocate", "1Gi", "--gpu", "2", "--hold"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as probe:
            try:
                next(line for line in probe.stdout if line.startswith("allocated"))
                memory = get_memory_info()
                [process] = nv.nvmlDeviceGetComputeRunningProcesses(self.gpus[2])
            finally:
                probe.kill()
        self.assertEqual((process.pid, process.usedGpuMemory), (probe.pid, memory.used))
        self.assertGreaterEqual(memory.used, 1024 * MIB)
        self.assertEqual(memory.reserved + memory.used + memory.free, memory.total)
        self.assertEqual(get_memory_info().used, 0)

    def test_injected_faults_are_reported(self):
        self.inject_fault(1, "lost")
        self.assert_nvml_error(nv.NVML_ERROR_GPU_IS_LOST, nv.nvmlDeviceGetName, self.gpus[1])
        self.inject_fault(2, "inforom")
        self.assert_nvml_error(nv.NVML_ERROR_CORRUPTED_INFOROM, nv.nvmlDeviceValidateInforom, self.gpus[2])
        self.inject_fault(3, "drain")
        nv.nvmlShutdown()
        nv.nvmlInit()
        self.assertEqual(nv.nvmlDeviceGetCount(), 7)

    def test_events_exclude_earlier_xids_and_xid_119(self):
        run_gpu_sim("fault", "4", "xid:13")
        events = nv.nvmlEventSetCreate()
        nv.nvmlDeviceRegisterEvents(self.gpus[4], nv.nvmlDeviceGetSupportedEventTypes(self.gpus[4]), events)
        run_gpu_sim("fault", "4", "xid:119")
        run_gpu_sim("fault", "4", "xid:48")
        event = nv.nvmlEventSetWait(events, 0)
        self.assertEqual((nv.nvmlDeviceGetIndex(event.device), event.eventData), (4, 48))
        self.assert_nvml_error(nv.NVML_ERROR_TIMEOUT, nv.nvmlEventSetWait, events, 0)
        nv.nvmlEventSetFree(events)

    def test_injected_latency_delays_the_call(self):
        run_gpu_sim("latency", "nvmlDeviceGetBrand", "50ms")
        started = time.monotonic()
        nv.nvmlDeviceGetBrand(self.gpus[0])
        self.assertGreaterEqual(time.monotonic() - started, 0.05)


class OldDriver(NvmlTestCase):
    def test_newer_symbols_are_missing(self):
        [gpu] = self.gpus
        self.assertEqual(nv.nvmlSystemGetDriverVersion(), "470.256.02")
        self.assertEqual(nv.nvmlDeviceGetMemoryInfo(gpu).total, 16160 * MIB)
        self.assert_nvml_error(nv.NVML_ERROR_FUNCTION_NOT_FOUND, nv.nvmlDeviceGetMemoryInfo, gpu, nv.nvmlMemory_v2)
        self.assert_nvml_error(nv.NVML_ERROR_FUNCTION_NOT_FOUND, nv.nvmlDeviceGetAddressingMode, gpu)


if __name__ == "__main__":
    unittest.main()
