"""Calls NVML, and prints each answer as a line of JSON, so that a crash or a hang loses no earlier answer."""

import ctypes
import json
import re
import time
from pathlib import Path
from typing import Any

LIBRARY_NAME = "libnvidia-ml.so.1"
# Where GKE's device plugin mounts the driver. An image's loader does not always search it.
CONTAINER_LIBRARY = Path("/usr/local/nvidia/lib64", LIBRARY_NAME)
# The functions that change nothing outside the calling process.
READ_ONLY_FUNCTION = re.compile(
    r"nvml(Init|Shutdown|EventSet|(System|Device|GpuInstance|ComputeInstance)(Get|Is|Query)"
    r"|DeviceValidateInforom|DeviceRegisterEvents)"
)
# Struct fields that identify a card, a host or a moment, or that hold a handle.
OMITTED_FIELDS = {"domain", "bus", "device", "gpuInstance", "clusterUuid", "cliqueId", "timestamp", "latencyUsec"}


def print_entry(section: str, key: str, value: object) -> None:
    print(json.dumps([section, key, value]), flush=True)


def convert_output(output: Any) -> Any:
    """Converts a ctypes object to JSON's types. An array loses the trailing elements that are all zero."""
    if isinstance(output, ctypes.Structure):
        names = [field[0] for field in output._fields_ if field[0] not in OMITTED_FIELDS]
        return {name: convert_output(getattr(output, name)) for name in names}
    if isinstance(output, ctypes.Array) and output._type_ is not ctypes.c_char:
        return [convert_output(element) for element in output if any(bytes(element))]
    value = getattr(output, "value", output)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def is_output(argument: object) -> bool:
    return not isinstance(argument, int | bytes | ctypes.c_void_p | None)


class Library:
    def __init__(self) -> None:
        try:
            self.functions = ctypes.CDLL(LIBRARY_NAME)
        except OSError:
            if not CONTAINER_LIBRARY.exists():
                raise
            self.functions = ctypes.CDLL(str(CONTAINER_LIBRARY))

    def query(self, scope: str, function_name: str, *arguments: Any) -> bool:
        """Records one call under `scope`, and returns whether it succeeded.

        Integers, bytes, None and `c_void_p` handles are passed by value, and the integers become part of the key.
        Any other argument is passed by reference and recorded as an output, unless it is an array of handles.
        """
        if not READ_ONLY_FUNCTION.match(function_name):
            raise ValueError(f"{function_name} is not known to be read-only")
        inputs = ", ".join(str(argument) for argument in arguments if isinstance(argument, int))
        key = f"{scope} {function_name}({inputs})"
        function = getattr(self.functions, function_name, None)
        if function is None:
            print_entry("calls", key, {"code": "missing symbol"})
            return False
        c_arguments = [ctypes.byref(argument) if is_output(argument) else argument for argument in arguments]
        # The next entry replaces this one, unless the call crashes or hangs.
        print_entry("calls", key, {"code": "no return"})
        start_time = time.perf_counter_ns()
        code: int = function(*c_arguments)
        answer: dict[str, object] = {"code": code, "microseconds": (time.perf_counter_ns() - start_time) // 1000}
        if code == 0:
            answer["outputs"] = [
                convert_output(argument)
                for argument in arguments
                if is_output(argument) and getattr(argument, "_type_", None) is not ctypes.c_void_p
            ]
        print_entry("calls", key, answer)
        return code == 0

    def query_handle(self, scope: str, function_name: str, *arguments: Any) -> ctypes.c_void_p | None:
        """Records a call whose last parameter returns a handle."""
        handles = (ctypes.c_void_p * 1)()
        return ctypes.c_void_p(handles[0]) if self.query(scope, function_name, *arguments, handles) else None
