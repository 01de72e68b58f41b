"""One request from the supervisor to a real worker and back. The tools are small scripts."""

import logging
import os
import re
import sys

import pytest

from gpt2block.core.errors import UsageError
from gpt2block.native.tools import ToolError
from gpt2block.worker import supervisor
from gpt2block.worker.supervisor import Supervisor, Tool
from tests.worker.sample_requests import Greeting, Pausing, Raising


def tool_of(code, limit=300, **environment):
    """The code finds the worker's command in `sys.argv[1:]`."""
    return Tool("fake", [sys.executable, "-c", f"import os, subprocess, sys, time\n{code}"], limit, environment)


def test_a_tool_gives_the_findings_with_its_own_output_and_status(make_job):
    request = Greeting(make_job("eager"))
    tool = tool_of("subprocess.run(sys.argv[1:], close_fds=False); print('1 error'); sys.exit(7)", GREETING="hi")
    ended = Supervisor(request).run_under(tool)
    assert (request.findings, ended.status) == (["hi"], 7)
    assert ended.output.endswith("hello from the worker\n1 error\n")


def test_a_tool_need_pass_on_no_file_descriptor(make_job):
    request = Greeting(make_job("eager"))
    code = (
        "os.closerange(0, os.sysconf('SC_OPEN_MAX'))\n"
        "for _ in range(3): os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    ended = Supervisor(request).run_under(tool_of(code, GREETING="hi"))
    assert (request.findings, ended.status, ended.output) == (["hi"], 0, "")


def test_a_tool_that_fails_before_it_starts_python_gives_its_status_and_output(make_job):
    request = Greeting(make_job("eager"))
    ended = Supervisor(request).run_under(tool_of("print('unknown option', file=sys.stderr); sys.exit(3)"))
    assert request.findings == []
    assert str(ended) == "It ended with exit status 3. Its last words:\n  unknown option"


def test_a_tool_that_succeeds_without_starting_python_has_not_finished(make_job):
    assert Supervisor(Greeting(make_job("eager"))).run_under(tool_of("")).status != 0


def test_a_missing_tool_is_named(make_job, tmp_path):
    with pytest.raises(ToolError, match="absent could not be started"):
        Supervisor(Greeting(make_job("eager"))).run_under(Tool("fake", [tmp_path / "absent"], limit=1))


def test_a_tool_that_never_ends_is_stopped(make_job, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "TOOL_SECONDS", 0)
    pid_file = tmp_path / "pid"
    tool = tool_of(f"print(os.getpid(), file=open({str(pid_file)!r}, 'w'), flush=True); time.sleep(600)", limit=3)
    with pytest.raises(ToolError, match=r"fake gave no answer in 3 s.*raise timeout="):
        Supervisor(Greeting(make_job("eager"))).run_under(tool)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


@pytest.mark.parametrize(("builds", "finding"), [(True, "done"), (False, "It gave no answer in 1 s")])
def test_a_build_extends_the_time_limit_and_a_log_record_does_not(builds, finding, make_job, caplog):
    caplog.set_level(logging.INFO, "gpt2block")
    request = Pausing(make_job("eager", timeout=1), builds)
    Supervisor(request).run()
    (found,) = request.findings
    assert found.startswith(finding)
    assert "Building gemm.cu with nvcc" in caplog.messages


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UsageError("Lower seq=."), r"Lower seq=\."),
        (
            ValueError("bad axis"),
            r"The run stopped at the step 'Loading the weights'\. ValueError at sample_requests\.py:\d+.*: bad axis",
        ),
    ],
)
def test_only_a_usage_error_is_reported_without_its_type_and_place(error, message, make_job):
    with pytest.raises(UsageError) as raised:
        Supervisor(Raising(make_job("eager"), error)).run()
    assert re.fullmatch(message, str(raised.value))
