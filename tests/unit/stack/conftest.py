import os

import pytest

_PREFIXES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TORCH", "TRITON_", "MIOPEN_", "HSA_", "XDG_", "AMDGPU_")


@pytest.fixture(autouse=True)
def _plain_variables(monkeypatch, tmp_path):
    """Workers inherit the variables of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(_PREFIXES) or name.endswith(("_VISIBLE_DEVICES", "_DEVICE_ORDINAL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
