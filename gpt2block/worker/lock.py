"""Lets one job at a time use a device, whoever on this machine started it."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from gpt2block.results.job import Device

log = logging.getLogger(__name__)

FOLDER = Path("/tmp")  # not TMPDIR, which schedulers set for each job


@contextlib.contextmanager
def exclusive(key: str, name: str) -> Iterator[None]:
    """Waits for the device's turn. The system releases the lock if its holder is killed."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = open_shared(FOLDER / f"gpt2block-{key}.lock")
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another job to leave the %s", name)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            log.warning(f"The {name} cannot be locked in {FOLDER} ({error.strerror}), so another job may share it.")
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
