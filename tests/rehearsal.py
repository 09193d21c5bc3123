"""Making CPU loaders take a GPU's paths: its passes and operators, the kernel, and the ladder."""

import torch

from dali_pipes.wrappers.config import Hardware
from dali_pipes.wrappers.runtime import kernel
from tests.helpers import DEVICE
from tests.kernel import host


def rehearse(monkeypatch):
    """From here on, DALI runs a GPU's graph with its CPU operators, and the host the kernel."""
    monkeypatch.setattr(Hardware, "on_gpu", True)
    monkeypatch.setattr(kernel, "launcher", host.launcher)


def gpu_or_rehearsal(monkeypatch):
    """The device on which loaders take a GPU's paths from here on."""
    if DEVICE == "cuda" and torch.cuda.is_available():
        return "cuda"
    rehearse(monkeypatch)
    return "cpu"
