"""Models and trackers on nodes with no route out, with the real libraries and two real models."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.hub import Hub
from tests.support.packages import make_venv
from tests.support.pythons import unavailable
from tests.support.user import eventually

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2_VOCABULARY = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main"


def downloaded(name, *files):
    """A part of the set-up, as fetching wheels is."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cache = CHECKOUT / ".cache/models"
    try:
        paths = [
            try_to_load_from_cache(name, file, cache)
            or hf_hub_download(name, file, cache_dir=cache)
            for file in files
        ]
    except OSError:
        unavailable(f"{name} cannot be downloaded from the Hugging Face Hub")
    return {file: Path(path).read_bytes() for file, path in zip(files, paths, strict=True)}


@pytest.fixture(scope="session")
def model_venv(lab, tmp_path_factory):
    wanted = ("torch", "transformers", "datasets", "nltk", "tiktoken", "scikit-learn", "wandb")
    folder = tmp_path_factory.mktemp("models")
    return make_venv(folder, *wanted, python="/usr/bin/python3", links=[lab.wheels])


@pytest.fixture
def hub(lab, laptop, model_venv, tmp_path, monkeypatch):
    """Each host that is to reach the Hub gets a server on its own loopback."""
    hub = Hub(lab.folder / "hub")  # The cluster's hosts have a /tmp of their own.
    variables = {"VIRTUAL_ENV": model_venv, "HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield hub
    shutil.rmtree(hub.folder)
    for node in ("node1", "node2"):  # These libraries leave files behind.
        lab.as_root(node, "sh", "-c", "rm -rf /tmp/torch* /tmp/pymp* /tmp/*wandb* /dev/shm/*")


def test_the_fine_tuning_example_runs_with_no_flag(lab, laptop, hub, monkeypatch):
    names = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    hub.publish(MINI_LM, downloaded(MINI_LM, *names) | {"pytorch_model.bin": "the same, older"})
    laptop.folder = laptop.folder.with_name("fine-tune")
    laptop.copy("examples/fine-tune")
    monkeypatch.setenv("PYTHONPATH", str(laptop.folder / "textkit/src"))
    laptop.folder /= "tuner"
    with hub.serving(lab.command("on", "laptop")):
        done = laptop.bundle("ship", "tuner.train:fit", "--json")
    result = json.loads(done.stdout)["result"]
    assert result["last_loss"] < result["first_loss"] / 2
    assert f"{MINI_LM}: sent 4 files, 91 MB" in done.stderr
    assert "pytorch_model.bin" not in hub.downloads()


LIBRARIES = """
    import datasets, nltk, tiktoken, torch, wandb
    from nltk.corpus import stopwords
    from sklearn.datasets import fetch_california_housing

    def run():
        nltk.download("stopwords")
        texts = datasets.load_dataset("lab/texts", "small", split="test")["text"]
        weights = torch.hub.load_state_dict_from_url("https://models.invalid/tiny.pth")
        tokens = tiktoken.get_encoding("gpt2").encode("no route out")
        houses = fetch_california_housing().target.tolist()
        with wandb.init(mode="online") as tracked:
            open("model.txt", "w").close()
            tracked.log_artifact("model.txt")
        return [list(texts), weights["w"].tolist(), tokens, stopwords.words("english"), houses]

    def unforeseen(name="https://models.invalid/other.pth"[::-1].encode()):
        try:
            torch.hub.load_state_dict_from_url(name.decode()[::-1])
        except OSError:
            return "random weights"
"""
CARD = """---
configs:
- {config_name: large, data_files: [{split: test, path: large/*}]}
- {config_name: small, data_files: [{split: test, path: small/*}]}
---
"""
FILL_CACHES = """
import joblib, numpy, sys, torch
torch.save({"w": torch.ones(2)}, f"{sys.argv[1]}/hub/checkpoints/tiny.pth")
joblib.dump(numpy.full((2, 9), 1e5), f"{sys.argv[2]}/cal_housing_py3.pkz")
"""
READ_RUN = """
import json, sys
from wandb.proto.wandb_internal_pb2 import Record
records = open(sys.argv[1], "rb").read()[7:]
found = {}
while records:
    size = int.from_bytes(records[4:6], "little")
    record, records = Record.FromString(records[7 : 7 + size]), records[7 + size :]
    found |= {"commit": record.run.git.commit} if record.HasField("run") else {}
    found |= {"file": entry.local_path for entry in record.artifact.manifest.contents}
print(json.dumps(found))
"""


def test_each_library_gets_its_downloads_and_wandb_runs_offline(
    lab, laptop, hub, model_venv, tmp_path, monkeypatch
):
    texts = {"README.md": CARD, "small/a.csv": "text\none\ntwo", "large/a.csv": "text\nthree"}
    hub.publish("lab/texts", texts, kind="dataset")
    names = ("TORCH_HOME", "SCIKIT_LEARN_DATA", "NLTK_DATA", "TIKTOKEN_CACHE_DIR")
    torch, sklearn, nltk, tiktoken = folders = [tmp_path / name for name in names]
    for name, folder in zip(names, folders, strict=True):
        monkeypatch.setenv(name, str(folder))
    for folder in (torch / "hub/checkpoints", sklearn, nltk / "corpora/stopwords", tiktoken):
        folder.mkdir(parents=True)
    (nltk / "corpora/stopwords/english").write_text("the\n")
    (torch / "hub/checkpoints/unused.pth").touch()
    gpt2 = downloaded("distilbert/distilgpt2", "merges.txt", "vocab.json").values()
    for name, content in zip(("vocab.bpe", "encoder.json"), gpt2, strict=True):
        key = hashlib.sha1(f"{GPT2_VOCABULARY}/{name}".encode()).hexdigest()
        (tiktoken / key).write_bytes(content)
    python = model_venv / "bin/python"
    laptop.execute([python, "-c", FILL_CACHES, torch, sklearn])
    laptop.write({"main.py": LIBRARIES}).commit()

    with hub.serving(lab.command("on", "laptop")):
        job = laptop.json("ship", "main:run")
    assert job["result"] == [["one", "two"], [1, 1], [3919, 6339, 503], ["the"], [1, 1]]
    assert "large/a.csv" not in hub.downloads()
    assert "unused.pth" not in laptop.bundle("inspect", job["job"]).stdout
    assert (
        lab.shell("login", "ls -d .cache/{huggingface,torch} nltk_data 2>&1 | grep -v such; :")
        == []
    )

    line = laptop.bundle("pull").stderr.partition("upload  ")[2].splitlines()[0]
    *words, run = shlex.split(line)
    [log] = (laptop.folder / run).glob("*.wandb")
    recorded = json.loads(laptop.execute([python, "-c", READ_RUN, log]).stdout)
    assert (words, recorded["commit"]) == (["wandb", "sync"], job["commit"])
    assert (laptop.folder / recorded["file"]).is_file()

    said = laptop.refused("ship", "main:unforeseen", expect=3)
    assert "needs a download from models.invalid, which did not travel" in said
    assert "--model" in said.partition("hint: ")[2]


def test_the_login_node_fetches_what_it_can_and_uses_a_site_s_cache(lab, laptop, hub, tmp_path):
    hub.publish("lab/tiny", {"config.json": "{}", "model.safetensors": "weights"})
    shared = lab.folder / "home/alice/.cache/huggingface/hub/models--lab--site"
    (shared / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (shared / "snapshots" / ("a" * 40) / "a.txt").write_text("the site's")
    (shared / "refs").mkdir()
    (shared / "refs/main").write_text("a" * 40)
    code = """
        from huggingface_hub import hf_hub_download
        def run():
            files = [("lab/tiny", "model.safetensors"), ("lab/site", "a.txt")]
            return [open(hf_hub_download(*each)).read() for each in files]
    """
    unpinned = "import huggingface_hub as h\nh.hf_hub_download(b'lab/site'.decode(), 'a.txt')"
    laptop.write({"main.py": code, "unpinned.py": unpinned})
    try:
        with (
            hub.serving(lab.command("on", "laptop")),
            hub.serving(lab.command("on", "login"), "login"),
        ):
            done = laptop.bundle("ship", "main:run", "--exclude", "lab/site")
            said = laptop.refused("ship", "unpinned.py", expect=3)
    finally:
        shutil.rmtree(shared.parents[1])
    assert done.stdout == """['weights', "the site's"]\n"""
    assert "needs the model lab/site, which did not travel" in said
    assert "lab/tiny: curnagl fetched 7 B" in done.stderr
    assert (hub.downloads(), hub.downloads("login")) == ([], ["model.safetensors"])


@pytest.mark.parametrize("start", [["--per", "node", "--", "python"], ["--", "srun", "python"]])
def test_every_node_shows_its_usage_and_its_stacks(lab, laptop, start):
    laptop.write({"wait.py": "import time\nheld = b'x' * (200 << 20)\ntime.sleep(600)"})
    job = json.loads(
        laptop.bundle("ship", "--detach", "--json", "--nodes", 2, *start, "wait.py").stdout
    )

    def peaks():
        nodes = laptop.json("status", job["job"])["nodes"]
        return {node["node"] for node in nodes if node["peak_mib"] > 200}

    eventually(lambda: peaks() == {"node1", "node2"}, pause=1)
    shown = laptop.bundle("status", "--stack").stdout
    assert shown.count('"wait.py", line 3') == 2
    laptop.bundle("cancel", job["job"])
    lab.becomes_clean()
