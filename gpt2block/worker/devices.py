"""The cards: what NVML tells of them without a CUDA context, and the lock that gives each to one job at a time."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml

from gpt2block.results.job import Device

log = logging.getLogger(__name__)

LOCKS = Path("/tmp")  # not TMPDIR, which schedulers set for each job


def visible() -> list[Device]:
    """The cards that CUDA will show under CUDA_DEVICE_ORDER=PCI_BUS_ID, which is the order of NVML and nvidia-smi."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            handles = selected(handles, setting)
        return [describe(handle, ordinal) for ordinal, handle in enumerate(handles)]
    except pynvml.NVMLError:  # no driver
        return []


def selected(handles: list[Any], setting: str) -> list[Any]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first that names no card."""
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-"):
            matches = [pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(entry))]
        elif entry.startswith("GPU-"):
            matches = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(entry)]
        else:
            matches = [handle for index, handle in enumerate(handles) if entry == str(index)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def describe(handle: Any, ordinal: int) -> Device:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Device(pynvml.nvmlDeviceGetName(handle), 10 * major + minor, ordinal, pynvml.nvmlDeviceGetUUID(handle))


def clock_reader(device: Device) -> Callable[[], int | None]:
    """A function that gives the card's SM clock in MHz, or None where the driver does not tell."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
        pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
    except pynvml.NVMLError:
        return lambda: None
    return lambda: int(pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM))


def memory_bytes(device: Device) -> int | None:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(device.uuid)).total)
    except pynvml.NVMLError:
        return None


def driver_version() -> str:
    pynvml.nvmlInit()
    return str(pynvml.nvmlSystemGetDriverVersion())


@contextlib.contextmanager
def exclusive(key: str, name: str) -> Iterator[None]:
    """Waits for the device's turn. The system releases the lock if its holder is killed."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = open_shared(LOCKS / f"gpt2block-{key}.lock")
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another job to leave the %s", name)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            log.warning(f"The {name} cannot be locked in {LOCKS} ({error.strerror}), so another job may share it.")
        yield


def holding(device: Device | None) -> contextlib.AbstractContextManager[None]:
    return exclusive(device.uuid, device.name) if device else contextlib.nullcontext()


def open_shared(file: Path) -> int:
    """Linux refuses O_CREAT on another user's file in /tmp, and flock needs no right to write."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    os.fchmod(descriptor, 0o644)  # whatever the umask
    return descriptor
