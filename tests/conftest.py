import pytest
import torch


def pytest_runtest_setup(item):
    hopper = item.get_closest_marker("hopper")
    if (hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
