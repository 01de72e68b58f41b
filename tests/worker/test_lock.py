import logging
import subprocess
import sys
import threading

import pytest

from gpt2block.worker import devices


@pytest.fixture(autouse=True)
def private_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "LOCKS", tmp_path)


def test_a_job_waits_for_its_own_card_only_and_a_killed_holder_lets_go(tmp_path, caplog):
    code = (
        "import pathlib, sys; from gpt2block.worker import devices; devices.LOCKS = pathlib.Path(sys.argv[1])\n"
        "with devices.exclusive('GPU-0', 'H100'): print(flush=True); input()"
    )
    waiting, entered = threading.Event(), threading.Event()

    def second_job():
        with devices.exclusive("GPU-0", "H100"):
            entered.set()

    caplog.set_level(logging.INFO, devices.log.name)
    caplog.handler.addFilter(lambda record: waiting.set() or True)
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"\n"
        with devices.exclusive("GPU-1", "H100"):
            assert not waiting.is_set()
        threading.Thread(target=second_job, daemon=True).start()
        assert waiting.wait(60)
        assert not entered.is_set()
        holder.kill()
    assert entered.wait(60)
    assert caplog.messages == ["Waiting for another job to leave the H100"]


def test_a_lock_that_cannot_be_made_is_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "LOCKS", tmp_path / "missing")
    with devices.exclusive("GPU-0", "H100"):
        assert "another job may share it" in caplog.text
