"""GPU workloads: `jobs.py NAME` prints the result of that function as JSON."""

import ctypes
import json
import os
import re
import subprocess
import sys
import time
from ctypes import byref, c_size_t, c_void_p

MIB = 1 << 20


def read_used_bytes():
    """Returns the used memory of the whole GPU, queried without the limiter."""
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    gpus = dict(line.split(", ") for line in subprocess.check_output(query, env=variables, text=True).splitlines())
    return int(gpus[os.environ["CUDA_VISIBLE_DEVICES"]]) * MIB


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            sys.exit(f"{name} failed with {code}")

    def get_used_and_total_bytes(self):
        free = c_size_t()
        total = c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value - free.value, total.value

    def compile_kernel(self):
        """Compiles a PTX kernel, which loads the driver's compiler libraries."""
        source = b".version 6.0\n.target sm_60\n.address_size 64\n.visible .entry k() { ret; }"
        self.call("cuModuleLoadData", byref(c_void_p()), source)


def list_loaded_driver_libraries():
    with open("/proc/self/maps") as maps:
        paths = set(re.findall(r"/\S*/lib(?:cuda\.|nvidia-)[^/\s]*$", maps.read(), re.MULTILINE))
    return [os.path.realpath(path) for path in paths]


def list_compiler_libraries():
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    Driver().compile_kernel()
    return list_loaded_driver_libraries()


def measure_context_overhead():
    before = read_used_bytes()
    driver = Driver()
    driver.compile_kernel()
    charged, total = driver.get_used_and_total_bytes()
    return {"charged": charged, "total": total, "used": read_used_bytes() - before}


def measure_managed_memory():
    driver = Driver()
    address = c_void_p()
    size = c_size_t(1024 * MIB)
    before, _ = driver.get_used_and_total_bytes()
    driver.call("cuMemAllocManaged", byref(address), size, 1)
    driver.call("cuMemsetD8_v2", address, 1, size)
    driver.call("cuCtxSynchronize")
    driver.compile_kernel()
    return driver.get_used_and_total_bytes()[0] - before


def measure_memory_after_fork():
    """Returns the bytes that stay in use after a process exits while its forked child keeps running."""
    before = read_used_bytes()
    reader, writer = os.pipe()
    if not os.fork():
        Driver().call("cuMemAlloc_v2", byref(c_void_p()), c_size_t(1024 * MIB))
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)
        os._exit(0)
    if os.wait()[1]:
        sys.exit("the parent failed")
    time.sleep(2)
    return read_used_bytes() - before


def fill_memory():
    before = read_used_bytes()
    import torch

    def allocate_until_failure():
        tensors = []
        try:
            # Twice the limit, in case there is none.
            while len(tensors) < 128:
                tensors.append(torch.ones(64 * MIB, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            pass
        torch.cuda.synchronize()
        return len(tensors), read_used_bytes() - before

    matrix = torch.ones(256, 256, device="cuda")
    (matrix @ matrix).sum().item()
    tensor_count, used_bytes = allocate_until_failure()
    torch.cuda.empty_cache()
    return {
        "tensor_count": tensor_count,
        "used": used_bytes,
        "refill_count": allocate_until_failure()[0],
        "total": torch.cuda.mem_get_info()[1],
    }


def replay_graph():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
    batch = torch.randn(256, 1024, device="cuda")
    graph = torch.cuda.CUDAGraph()
    side_stream = torch.cuda.Stream()
    with torch.no_grad():
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(50):
                model(batch)
        torch.cuda.current_stream().wait_stream(side_stream)
        with torch.cuda.graph(graph):
            replayed = model(batch)
        batch.normal_()
        for _ in range(500):
            graph.replay()
        return torch.allclose(replayed, model(batch), atol=1e-3)


def measure_matmul_rate():
    """Returns the matrix multiplications per second."""
    import torch

    matrix = torch.ones(4096, 4096, dtype=torch.half, device="cuda")
    count = 0
    (matrix @ matrix).sum().item()
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < 8:
        for _ in range(20):
            matrix @ matrix
        torch.cuda.synchronize()
        count += 20
    return count / (time.perf_counter() - start_time)


def measure_durations():
    """Returns the seconds of each operation, as the minimum of several rounds."""
    import torch

    def measure_min_seconds(round_count, call_count, operation):
        times = []
        for _ in range(round_count):
            start_time = time.perf_counter()
            for _ in range(call_count):
                operation()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start_time)
        return min(times)

    start = measure_min_seconds(1, 1, lambda: torch.ones(1, device="cuda"))
    small = torch.ones(16, device="cuda")
    large = torch.ones(4096, 4096, dtype=torch.half, device="cuda")
    return {
        "start": start,
        "small kernels": measure_min_seconds(7, 20_000, lambda: small.add_(1)),
        "allocation": measure_min_seconds(
            5, 200, lambda: (torch.empty(64 * MIB, device="cuda").numel(), torch.cuda.empty_cache())
        ),
        "matmul": measure_min_seconds(5, 300, lambda: large @ large),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
