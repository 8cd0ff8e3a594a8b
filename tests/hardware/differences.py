"""Lists the differences between the recording of a real machine and that of a simulated one."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Recording = dict[str, Any]

# The outputs of these depend on the load or on the module's numbering, so only their codes are compared.
VOLATILE_FUNCTION = re.compile(r"Temperature|PowerUsage|PerformanceState|Utilization|RunningProcesses|MinorNumber")
VOLATILE_FIELDS = {"free", "used"}
# A call is reported if it takes at least this much longer on one machine than on the other.
TIME_DIFFERENCE_MICROSECONDS = 10_000
# The minor of a GPU, and the majors that the kernel assigns dynamically, differ between two boots of one machine.
GPU_NODE = re.compile(r"(?<=nvidia)\d+$")
DYNAMIC_MAJORS = {*range(234, 255), *range(384, 512)}
MAX_LISTED_ITEMS = 6
ERROR_NAMES = {
    0: "SUCCESS",
    1: "UNINITIALIZED",
    2: "INVALID_ARGUMENT",
    3: "NOT_SUPPORTED",
    4: "NO_PERMISSION",
    6: "NOT_FOUND",
    7: "INSUFFICIENT_SIZE",
    10: "TIMEOUT",
    13: "FUNCTION_NOT_FOUND",
    25: "ARGUMENT_VERSION_MISMATCH",
    999: "UNKNOWN",
}


def format_list(items: list[str]) -> str:
    excess_count = len(items) - MAX_LISTED_ITEMS
    return "; ".join(items[:MAX_LISTED_ITEMS]) + (f"; and {excess_count} more" if excess_count > 0 else "")


def format_difference(real: object, simulated: object) -> str:
    return f"real {json.dumps(real)}, simulated {json.dumps(simulated)}"


def compare_answers(function_name: str, real: dict[str, Any], simulated: dict[str, Any]) -> Iterator[str]:
    if real["code"] != simulated["code"]:
        codes = [ERROR_NAMES.get(answer["code"], answer["code"]) for answer in [real, simulated]]
        yield f"real {codes[0]}, simulated {codes[1]}"
    elif not VOLATILE_FUNCTION.search(function_name):
        for real_output, simulated_output in zip(real.get("outputs", []), simulated.get("outputs", [])):
            if isinstance(real_output, dict):
                for field, value in real_output.items():
                    if field not in VOLATILE_FIELDS and value != simulated_output.get(field):
                        yield f"{field}: {format_difference(value, simulated_output.get(field))}"
            elif real_output != simulated_output:
                yield format_difference(real_output, simulated_output)


def compare_calls(real: dict[str, Any], simulated: dict[str, Any]) -> Iterator[str]:
    """Calls of one function that differ in the same way share a line."""
    calls_by_difference: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in sorted(real.keys() | simulated.keys()):
        scope, function_name, inputs = re.split(r" (nvml\w+)", key)
        if key in real and key in simulated:
            differences = list(compare_answers(function_name, real[key], simulated[key]))
        else:
            differences = [f"reached only on the {'real' if key in real else 'simulated'} machine"]
        for difference in differences:
            calls_by_difference[function_name, difference].append(scope + inputs.replace("()", ""))
    for (function_name, difference), calls in sorted(calls_by_difference.items()):
        yield f"{function_name}: {difference} [{format_list(calls)}]"


def compare_times(real: dict[str, Any], simulated: dict[str, Any]) -> Iterator[str]:
    for key in sorted(real.keys() & simulated.keys()):
        times = [calls[key].get("microseconds", 0) for calls in [real, simulated]]
        if abs(times[0] - times[1]) >= TIME_DIFFERENCE_MICROSECONDS:
            yield f"{key}: real {times[0] / 1000:.1f} ms, simulated {times[1] / 1000:.1f} ms"


def compare_entries(real: dict[str, Any], simulated: dict[str, Any]) -> Iterator[str]:
    for key in sorted(real.keys() | simulated.keys()):
        if key not in real or key not in simulated:
            yield f"{key}: only {'real' if key in real else 'simulated'}"
        elif real[key] != simulated[key]:
            yield f"{key}: {format_difference(real[key], simulated[key])}"


def compare_proc_files(real: dict[str, list[str]], simulated: dict[str, list[str]]) -> Iterator[str]:
    yield from compare_entries(dict.fromkeys(real), dict.fromkeys(simulated))
    for key in sorted(real.keys() & simulated.keys()):
        for machine, lines, other_lines in [("real", real, simulated), ("simulated", simulated, real)]:
            common_lines = set(map(normalize_proc_line, other_lines[key]))
            if unique_lines := [line for line in map(normalize_proc_line, lines[key]) if line not in common_lines]:
                yield f"{key}: lines only {machine}: {format_list(unique_lines)}"


def normalize_proc_line(line: str) -> str:
    words = line.split()
    if words and words[0].isdigit() and int(words[0]) in DYNAMIC_MAJORS:
        words[0] = "dynamic"
    return re.sub(r"(?<=Device Minor: )\d+", "N", " ".join(words))


def normalize_descriptors(descriptors: dict[str, list[str]]) -> dict[str, list[str]]:
    return {key: [GPU_NODE.sub("N", path) for path in paths] for key, paths in descriptors.items()}


def normalize_nodes(nodes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    normalized = {}
    for name, node in nodes.items():
        major = "dynamic" if node["major"] in DYNAMIC_MAJORS else node["major"]
        minor = "N" if GPU_NODE.search(name) else node["minor"]
        normalized[GPU_NODE.sub("N", name)] = {**node, "major": major, "minor": minor}
    return normalized


def normalize_files(files: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A simulated file has the name, link and SONAME of the real one, but not its size or its dependencies."""
    return {name: {key: file[key] for key in ["link", "soname"] if key in file} for name, file in files.items()}


def find_differences(real: Recording, simulated: Recording) -> dict[str, list[str]]:
    """Returns the lines of each section."""
    differences = {
        "errors": list(compare_entries(real["errors"], simulated["errors"])),
        "calls": list(compare_calls(real["calls"], simulated["calls"])),
        "times": list(compare_times(real["calls"], simulated["calls"])),
        "proc": list(compare_proc_files(real["proc"], simulated["proc"])),
    }
    normalizers: dict[str, Any] = {
        "descriptors": normalize_descriptors,
        "nodes": normalize_nodes,
        "files": normalize_files,
    }
    for section, normalize in normalizers.items():
        differences[section] = list(compare_entries(normalize(real[section]), normalize(simulated[section])))
    return differences
