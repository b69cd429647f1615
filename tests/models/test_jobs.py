"""A job gets the pinned files, with a network or without. The real `huggingface_hub` asks for them."""

import shutil
import sys

import pytest

from tests.support.hub import TOKEN

READ = """
    from pathlib import Path
    from huggingface_hub import hf_hub_download, snapshot_download

    def run(name="lab/tiny", file="model.safetensors"):
        return Path(hf_hub_download(name, file, cache_dir="own", subfolder=".")).read_text()

    def everything():
        folder = Path(snapshot_download("lab/tiny", ignore_patterns=["*.bin"], local_dir="here"))
        return sorted(file.name for file in folder.rglob("*.*") if ".cache" not in file.parts)

    def hidden(text):
        try:
            return Path(hf_hub_download(*bytes.fromhex(text).decode().split())).read_text()
        except Exception:
            return "another answer"
"""


def hidden(text):
    return ("main:hidden", "--arg", f"text='{text.encode().hex()}'")


def test_last_month_s_bundle_gets_last_month_s_weights(user, hub):
    user.write({"main.py": READ})
    with hub.serving():
        user.build(output="old.tar.gz")
        hub.publish("lab/tiny", {"model.safetensors": "newer weights"})
        assert user.result("old.tar.gz", "--cache") == "weights"
        assert user.result("main:run", "--cache") == "newer weights"
        assert hub.downloads() == ["model.safetensors"] * 2
    again = user.bundle("run", "old.tar.gz")
    assert "lab/tiny: nothing new" in again.stderr
    assert again.stdout == "weights\n"


def test_a_snapshot_is_whole_with_no_network(user, hub):
    user.write({"main.py": READ})
    with hub.serving():
        user.build("main:everything", output="all.tar.gz")
        online = user.result("all.tar.gz")
    assert user.result("all.tar.gz") == online
    assert online == ["config.json", "model.onnx", "model.safetensors", "tokenizer.json"]


def test_an_unforeseen_download_works_with_a_network_and_stops_the_job_without(user, hub, tmp_path):
    user.write({"main.py": READ})
    with hub.serving():
        assert user.result(*hidden("lab/tiny config.json")) == '{"model_type": "tiny"}'
    shutil.rmtree(tmp_path / "hf/hub")
    said = user.refused("run", *hidden("lab/tiny config.json"), expect=3)
    assert "main.py:13 needs the model lab/tiny, which did not travel" in said
    assert "hint: add --model lab/tiny" in said
    with hub.serving():
        user.bundle("run", *hidden("lab/tiny config.json"), "--model", "lab/tiny")
    said = user.refused("run", *hidden("lab/tiny onnx/model.onnx"), "--model", "lab/tiny", expect=3)
    assert "hint: add --model lab/tiny:onnx/model.onnx" in said
    # The repository has no such file, so the program's own `except` is right.
    assert user.result(*hidden("lab/tiny absent.json"), "--model", "lab/tiny") == "another answer"


def test_a_name_that_the_hub_refuses_fails_in_the_job_as_it_does_at_home(user, hub):
    source = """
        from huggingface_hub import hf_hub_download, list_repo_files

        def run():
            try:
                return hf_hub_download("lab/absent", "config.json")
            except Exception:
                hf_hub_download("lab/tiny", "config.json")
                return len(list_repo_files("lab/tiny"))
    """
    with hub.serving():
        user.write({"main.py": source}).build(output="b.tar.gz")
        assert user.result("b.tar.gz") == 5
    assert user.result("b.tar.gz") == 5


def test_each_point_of_a_sweep_gets_its_own_model(user, hub):
    hub.publish("lab/other", {"model.safetensors": "other weights"})
    sweep = "target: main:run\nsweep: {name: [lab/tiny, lab/other]}"
    with hub.serving():
        done = user.write({"main.py": READ, "s.yaml": sweep}).bundle(
            "sweep", "s.yaml", "--cluster", "local"
        )
    assert "2 succeeded" in done.stderr
    assert all(name in done.stderr.partition("models")[2] for name in ("lab/tiny", "lab/other"))


def test_trace_finds_what_the_scan_cannot(user, hub):
    user.write({"main.py": READ})
    with hub.serving():
        found = user.json("trace", *hidden("lab/tiny onnx/model.onnx"), "--write")
        assert found["models"] == ["lab/tiny:onnx/model.onnx"]
        assert user.json("trace", *hidden("lab/tiny onnx/model.onnx"))["models"] == []
    assert user.result(*hidden("lab/tiny onnx/model.onnx")) == "a graph"


def test_the_laptop_fetches_a_gated_model_and_keeps_its_token(user, hub, tmp_path):
    hub.publish("lab/gated", {"model.safetensors": "guarded"}, access="gated")
    user.write({"main.py": READ, ".env": f"HF_TOKEN={TOKEN}"})
    with hub.serving():
        done = user.bundle("run", "main:run", "--arg", "name=lab/gated")
    assert (done.stdout, "lab/gated: sent 1 file" in done.stderr) == ("guarded\n", True)
    stored = (f for f in (tmp_path / "home").rglob("*") if f.is_file())
    assert not [file for file in stored if TOKEN.encode() in file.read_bytes()]


@pytest.mark.own_root
def test_gc_frees_a_model_and_a_new_ship_brings_it_back(user, hub, tmp_path):
    user.write({"main.py": READ})
    with hub.serving():
        assert user.result("main:run") == "weights"
        user.bundle("gc", "--cluster", "local", "--older-than", "0")
        kept = (f for f in (tmp_path / "home/host").rglob("*") if f.is_file())
        assert not [file for file in kept if file.read_bytes() == b"weights"]
        assert user.result("main:run") == "weights"


def test_a_terminal_is_asked_before_a_large_transfer(user, hub):
    limit = "import bundler.launch.models as m; m.ASKS_ABOVE_BYTES = 5; from bundler.cli import main; main()"
    user.write({"main.py": READ}).command = [sys.executable, "-c", limit]
    with hub.serving():
        terminal = user.at_terminal("run", "main:run")
        terminal.expect(r"Put 7 B on local for lab/tiny\? \[y/N\]")
        terminal.sendline("n")
        terminal.expect("nothing was submitted")
    assert hub.downloads() == []
