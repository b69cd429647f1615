import pytest

from tests.support.hub import Hub
from tests.support.packages import make_venv

TINY = {
    "config.json": '{"model_type": "tiny"}',
    "tokenizer.json": "{}",
    "model.safetensors": "weights",
    "pytorch_model.bin": "older weights",
    "onnx/model.onnx": "a graph",
}


@pytest.fixture(scope="session")
def hub_venv(tmp_path_factory):
    return make_venv(tmp_path_factory.mktemp("hub"), "huggingface-hub")


@pytest.fixture
def hub(user, hub_venv, tmp_path, monkeypatch):
    """It is not being served yet, and has the model lab/tiny."""
    hub = Hub(tmp_path / "hub")
    hub.commit = hub.publish("lab/tiny", TINY)
    variables = {"VIRTUAL_ENV": hub_venv, "HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return hub
