"""NVIDIA's Python libraries under the limiter. GPU 0 has a limit of 3000 MiB, and GPU 1 has none."""

import unittest

import pynvml as nv
from cuda.bindings import driver as cu

MIB = 1 << 20
LIMIT_BYTES = 3000 * MIB
OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def unwrap_result(result):
    assert result[0] == cu.CUresult.CUDA_SUCCESS, result
    return result[1] if len(result) == 2 else result[1:]


class Share(unittest.TestCase):
    def setUp(self):
        unwrap_result(cu.cuInit(0))
        nv.nvmlInit()
        unwrap_result(cu.cuCtxSetCurrent(unwrap_result(cu.cuDevicePrimaryCtxRetain(0))))
        self.addCleanup(cu.cuDevicePrimaryCtxRelease, 0)

    def test_cuda_and_nvml_report_the_same_limit(self):
        unwrap_result(cu.cuMemAlloc(1000 * MIB))
        free, total = unwrap_result(cu.cuMemGetInfo())
        self.assertEqual((total, unwrap_result(cu.cuDeviceTotalMem(0))), (LIMIT_BYTES, LIMIT_BYTES))
        gpu = nv.nvmlDeviceGetHandleByIndex(0)
        [process] = nv.nvmlDeviceGetComputeRunningProcesses(gpu)
        for memory in nv.nvmlDeviceGetMemoryInfo(gpu), nv.nvmlDeviceGetMemoryInfo(gpu, nv.nvmlMemory_v2):
            self.assertEqual((memory.total, memory.free, memory.used), (LIMIT_BYTES, free, process.usedGpuMemory))

    def test_unlimited_gpu_reports_its_real_memory(self):
        self.assertEqual(nv.nvmlDeviceGetMemoryInfo(nv.nvmlDeviceGetHandleByIndex(1)).total, 15360 * MIB)
        self.assertGreater(unwrap_result(cu.cuDeviceTotalMem(1)), 14000 * MIB)

    def test_limiter_parses_the_structs_of_cuda_bindings(self):
        allocation_properties = cu.CUmemAllocationProp()
        pool_properties = cu.CUmemPoolProps()
        allocation_properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        pool_properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        for properties in allocation_properties, pool_properties:
            properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        descriptor = cu.CUDA_ARRAY3D_DESCRIPTOR()
        descriptor.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
        descriptor.NumChannels = 4
        descriptor.Width = descriptor.Height = 256

        def create_array(size):
            descriptor.Depth = size // MIB
            return cu.cuArray3DCreate(descriptor)

        def launch_graph(size):
            graph = unwrap_result(cu.cuGraphCreate(0))
            node = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
            node.poolProps = pool_properties
            node.bytesize = size
            unwrap_result(cu.cuGraphAddMemAllocNode(graph, None, 0, node))
            return cu.cuGraphLaunch(unwrap_result(cu.cuGraphInstantiate(graph, 0)), 0)

        for allocate in [
            cu.cuMemAlloc,
            lambda size: cu.cuMemAllocAsync(size, 0),
            lambda size: cu.cuMemAllocFromPoolAsync(size, unwrap_result(cu.cuMemPoolCreate(pool_properties)), 0),
            lambda size: cu.cuMemCreate(size, allocation_properties, 0),
            create_array,
            launch_graph,
        ]:
            self.assertEqual(allocate(LIMIT_BYTES)[0], OUT_OF_MEMORY)
            free, _ = unwrap_result(cu.cuMemGetInfo())
            unwrap_result(allocate(64 * MIB))
            self.assertEqual(unwrap_result(cu.cuMemGetInfo())[0], free - 64 * MIB)


unittest.main()
