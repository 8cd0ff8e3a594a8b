"""Workloads for the sandbox: `container_jobs.py NAME` prints the result of that function as JSON."""

import ctypes
import json
import os
import sys

from jobs import Driver, list_loaded_driver_libraries


def can_load_nvml():
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def build_result(is_correct):
    libraries = list_loaded_driver_libraries()
    return {
        "is_correct": bool(is_correct),
        "libraries": libraries,
        "total_bytes": Driver().get_used_and_total_bytes()[1],
    }


def run_driver_api():
    driver = Driver()
    driver.compile_kernel()
    return build_result(driver.get_used_and_total_bytes()[0] > 0)


def run_torch_compile():
    """Triton links a helper against libcuda, which it must find by itself."""
    import torch

    def compute(matrix):
        return (torch.sin(matrix) * 2 + matrix @ matrix).sum(dim=0)

    matrix = torch.rand(256, 256, device="cuda")
    return build_result(torch.allclose(torch.compile(compute, fullgraph=True)(matrix), compute(matrix), rtol=1e-3))


def run_jax():
    """By default JAX takes 75% of the memory that the GPU reports."""
    import jax

    result = jax.jit(lambda matrix: (matrix @ matrix).sum())(jax.numpy.ones((128, 128)))
    return build_result(jax.default_backend() == "gpu" and result == 128**3)


def run_cupy():
    import cupy

    double = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x", "double_values")
    return build_result(double(cupy.ones(1024, dtype="float32")).sum() == 2048)


# Without this cache, the driver's compiler libraries must load.
os.environ["CUDA_CACHE_DISABLE"] = "1"
print(json.dumps(globals()[sys.argv[1]]()))
