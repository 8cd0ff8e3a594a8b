"""Removes what identifies a card or a host from a recording, and keeps the format of each value."""

import re
from typing import Any

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
PCI_ADDRESS = re.compile(r"\b([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])\b", re.IGNORECASE)
# /proc/driver/nvidia/version names the account and the host that built the module.
BUILD_ACCOUNT = re.compile(r"[\w.-]+@[\w.-]*")
# The other fields of /proc/driver/nvidia/gpus/*/information lose their values.
PUBLIC_INFORMATION_FIELD = re.compile(
    r"(Model|GPU UUID|Video BIOS|Bus Type|DMA Size|DMA Mask|Bus Location|Device Minor|GPU Firmware|GPU Excluded):"
)
OTHER_DEVICE_BUS = 0xFF


def redact_information(line: str) -> str:
    return line if PUBLIC_INFORMATION_FIELD.match(line) else re.sub(r"^([^:]*:\s*)?.*", r"\1<redacted>", line)


def redact_text(text: str, gpu_addresses: list[str]) -> str:
    """A GPU's PCI address gets its index in `gpu_addresses` as the bus number, so that GPUs stay distinct."""

    def replace_address(match: re.Match[str]) -> str:
        address = f"{int(match[1], 16):04x}:{match[2].lower()}"
        bus = gpu_addresses.index(address) if address in gpu_addresses else OTHER_DEVICE_BUS
        return f"{'0' * len(match[1])}:{bus:02x}:00.0"

    return PCI_ADDRESS.sub(replace_address, BUILD_ACCOUNT.sub("<account>", UUID.sub("<uuid>", text)))


def redact_json(value: Any, gpu_addresses: list[str]) -> Any:
    if isinstance(value, str):
        return redact_text(value, gpu_addresses)
    if isinstance(value, list):
        return [redact_json(element, gpu_addresses) for element in value]
    if not isinstance(value, dict):
        return value
    redacted = {}
    for key, element in value.items():
        public_element = list(map(redact_information, element)) if key.endswith("/information") else element
        redacted[redact_text(key, gpu_addresses)] = redact_json(public_element, gpu_addresses)
    return redacted
