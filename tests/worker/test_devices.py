import pynvml
import pytest
import torch

from gpt2block.worker import devices


@pytest.fixture
def three_cards(monkeypatch):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": "abc".__getitem__,
        "nvmlDeviceGetName": str,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle * 8}",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 9),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("setting", "names"), [(None, "abc"), ("", ""), ("2,0", "ca"), ("1,-1,2", "b"), ("GPU-cc,GPU-a", "ca"), ("7", "")]
)
def test_cards_are_numbered_as_cuda_will_number_them(setting, names, three_cards, monkeypatch):
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [(card.ordinal, card.name, card.arch) for card in devices.visible()] == [(*p, 89) for p in enumerate(names)]


def test_no_driver_means_no_cards(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert devices.visible() == []


@pytest.mark.gpu
def test_nvml_and_pytorch_see_the_same_cards():
    capabilities = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    assert sorted(divmod(card.arch, 10) for card in devices.visible()) == sorted(capabilities)
