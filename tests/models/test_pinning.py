"""The models that a program names are found, and pinned in its manifest."""

import json
import shlex

import pytest

from bundle_runner.errors import BundleError
from bundler.pin.models.needed_files import needed
from bundler.pin.models.wanted import Files
from tests.support.hub import TOKEN
from tests.support.packages import make_wheel
from tests.support.user import pins

# The libraries need not be installed for their calls to be read.
LIBRARIES = ("transformers", "sentence_transformers", "datasets", "torch", "fire", "yaml")
LOAD = "from transformers import AutoModel, AutoTokenizer\n"


def models(user, line="", **content):
    words = ("python", "main.py", *shlex.split(line))
    manifest = user.command_manifest(
        *words, exclude=(*LIBRARIES, *content.pop("exclude", ())), **content
    )
    return {model.flag: [file.path for file in model.files] for model in manifest.models}


@pytest.fixture
def served(hub):
    hub.publish("lab/other", {"config.json": "{}"})
    with hub.serving():
        yield hub


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("NAME = 'lab/tiny'\ndef unused(): AutoModel.from_pretrained('lab/other')\nAutoModel.from_pretrained(NAME)", ""),
        ("import argparse\np = argparse.ArgumentParser()\np.add_argument('--net', default='lab/other')\nAutoModel.from_pretrained(p.parse_args().net)", "--net lab/tiny"),
        ("import sys\nAutoModel.from_pretrained({'a': 'lab/tiny', 'b': 'lab/other'}[sys.argv[1]])", "a"),
        ("import sys\nif sys.argv[1] == 'a': n = 'tiny'\nelse: n = 'other'\nAutoModel.from_pretrained(f'lab/{n}')", "a"),
        ("import yaml\nAutoModel.from_pretrained(yaml.safe_load(open('c.yaml'))['a']['b'])", ""),
        ("import os\nAutoModel.from_pretrained(os.environ.get('WHICH', 'lab/tiny'))", ""),
        ("import torch\nclass M(torch.nn.Module):\n    def __init__(self, n): self.n = n\n    def setup(self): AutoModel.from_pretrained(self.n)\ntorch.fit(M('lab/tiny'))", ""),
        ("import dataclasses\n@dataclasses.dataclass\nclass C:\n    name: str = 'lab/tiny'\nAutoModel.from_pretrained(C().name)", ""),
        ("import fire\ndef main(net='lab/other'): AutoModel.from_pretrained(net)\nfire.Fire(main)", "--net lab/tiny"),
        ("import transformers\na, = transformers.HfArgumentParser().parse_args_into_dataclasses()\nAutoModel.from_pretrained(a.model_name_or_path)", "--model_name_or_path lab/tiny --output_dir lab/other"),
        ("import transformers\ntransformers.pipeline('fill-mask', model='lab/tiny')", ""),
        ("m = AutoModel.from_pretrained('lab/tiny')\nm.save_pretrained('out/best')\nAutoModel.from_pretrained('out/best')\nAutoModel.from_pretrained('local')", ""),
    ],
)  # fmt: skip
def test_the_model_that_this_command_loads_is_found_and_no_other(user, served, source, line):
    user.write({"main.py": LOAD + source, "c.yaml": "a: {b: lab/tiny}", "local/config.json": "{}"})
    assert models(user, line) == {
        "lab/tiny": ["config.json", "model.safetensors", "tokenizer.json"]
    }
    assert "model.safetensors" not in served.downloads()


def test_a_function_s_arguments_and_live_globals_name_models(user, served):
    user.write({"main.py": f"{LOAD}def run(name='lab/other'): AutoTokenizer.from_pretrained(name)"})
    [model] = user.manifest(kwargs={"name": "lab/tiny"}, exclude=LIBRARIES).models
    assert (model.name, model.commit, model.where) == ("lab/tiny", served.commit, "main.py:2")
    assert [file.path for file in model.files] == ["config.json", "tokenizer.json"]
    script = """
        import bundler, huggingface_hub
        NAME = "lab/other"
        def run():
            return huggingface_hub.hf_hub_download(NAME, "config.json")
        NAME = "LAB/TINY".lower()
        print(*(model.name for model in bundler.build(run).manifest.models))
    """
    assert user.script(script).stdout == "lab/tiny\n"
    script = """
        import bundler, huggingface_hub
        @bundler.remote
        def run(name="lab/other"):
            return huggingface_hub.hf_hub_download(name, "config.json")
        print(*(model.name for model in bundler.build(run, args=["lab/tiny"]).manifest.models))
    """
    assert user.script(script).stdout == "lab/tiny\n"


def test_a_setting_that_merely_looks_like_a_name_on_the_hub_brings_nothing(user, served):
    served.publish("cifar10", {"train.csv": "a"}, kind="dataset")
    user.write({"main.py": "import huggingface_hub"})
    assert models(user, "--dataset cifar10 --output_dir lab/tiny") == {}


def test_a_data_set_brings_the_folder_that_is_asked_for(user, served):
    served.publish("lab/texts", {"en/train.csv": "a", "fr/train.csv": "b"}, kind="dataset")
    user.write({"main.py": "import datasets\ndatasets.load_dataset('lab/texts', data_dir='en/')"})
    assert models(user) == {"datasets/lab/texts": ["en/train.csv"]}


def test_an_adapter_brings_its_base_and_a_short_name_its_owner(user, served):
    served.publish(
        "sentence-transformers/short",
        {"adapter_config.json": '{"base_model_name_or_path": "lab/other"}'},
    )
    user.write({"main.py": "import sentence_transformers as s\ns.SentenceTransformer('short')"})
    assert list(models(user)) == ["lab/other", "sentence-transformers/short"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("AutoModel.from_pretrained('lab/tinny')", "main.py:2 loads lab/tinny, which the Hub does not have"),
        ("AutoModel.from_pretrained('lab/tiny', revision='v9')", "has no revision 'v9'"),
        ("AutoModel.from_pretrained('lab/gated')", "is gated"),
        ("AutoModel.from_pretrained('lab/private')", "if it is private, log in"),
        ("import huggingface_hub as h; h.hf_hub_download('lab/tiny', 'confg.json')", "did you mean 'config.json'?"),
    ],
)  # fmt: skip
def test_what_the_hub_would_refuse_is_refused(user, served, call, message):
    for access in ("gated", "private"):
        served.publish(f"lab/{access}", {"model.safetensors": access}, access=access)
    with pytest.raises(BundleError) as refusal:
        models(user.write({"main.py": LOAD + call}))
    assert message in str(refusal.value)
    assert not models(user, exclude=("lab/*",))
    assert not models(user.write({"main.py": f"{LOAD}try: {call}\nexcept OSError: pass"}))


def test_a_token_opens_a_gated_model_and_stays_out_of_the_bundle(user, served):
    served.publish("lab/gated", {"config.json": "{}"}, access="gated")
    user.write({"main.py": "def run(): pass", ".env": f"HF_TOKEN={TOKEN}"})
    bundle = user.build(models=("lab/gated",))
    assert [model.needs_token for model in bundle.manifest.models] == [True]
    assert not any(TOKEN.encode() in b"".join(chunks) for _, chunks in bundle.checked_files())
    assert TOKEN.encode() not in bundle.raw_manifest


def test_with_no_hub_the_last_answer_counts_or_else_a_warning_is_given(user, hub):
    user.write({"main.py": f"{LOAD}AutoModel.from_pretrained('lab/tiny')"})
    [warning] = [
        w
        for w in user.command_manifest("main.py", exclude=LIBRARIES).warnings
        if w.code == "unpinned-model"
    ]
    assert "the Hub cannot be reached" in warning.message
    with hub.serving():
        online = models(user)
    assert models(user) == online != {}


def test_the_flag_takes_revisions_files_and_other_libraries(user, served, tmp_path, monkeypatch):
    served.publish("lab/tiny", {"config.json": "2"}, branch="v2")
    served.publish("lab/texts", {"train.csv": "a"}, kind="dataset")
    (tmp_path / "nltk/corpora/words").mkdir(parents=True)
    (tmp_path / "nltk/corpora/words/en").write_text("a")
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "nltk"))
    flags = ("lab/tiny@v2", "lab/tiny:onnx/*", "datasets/lab/texts", "nltk:corpora/words")
    assert models(user.write({"main.py": ""}), models=flags) == {
        "datasets/lab/texts": ["train.csv"],
        "lab/tiny": ["onnx/model.onnx"],
        "lab/tiny@v2": ["config.json"],
        "nltk:corpora/words": ["corpora/words/en"],
    }
    for bad, message in {
        "a/b/c": "names no",
        "nltk:x/y": "is not in",
        "nltk:../x": "nltk",
        "lab/no": "does not have",
    }.items():
        assert message in user.refused("build", "main.py", "--model", bad)


def test_inspect_diff_check_and_the_sbom_cover_models(user, served):
    user.write(
        {"main.py": "def run(): pass", "pyproject.toml": "[tool.bundle]\nmodels = ['lab/tiny']"}
    )
    user.build(output="old.tar.gz")
    newer = served.publish("lab/tiny", {"model.safetensors": "better weights"})
    user.build(output="new.tar.gz")
    assert f"lab/tiny  1 file, 14 B, {newer[:12]}" in user.bundle("inspect", "new.tar.gz").stdout
    [change] = user.json("diff", "old.tar.gz", "new.tar.gz", expect=1)["changes"]
    assert (change["section"], change["before"][-12:]) == ("models", served.commit[:12])
    assert (
        f"pkg:huggingface/lab/tiny@{newer}" in user.bundle("inspect", "new.tar.gz", "--sbom").stdout
    )
    user.write({"old.json": json.dumps(user.json("inspect", "old.tar.gz"))})
    assert (
        "lab/tiny is changed"
        in user.bundle("check", "new.tar.gz", "--snapshot", "old.json", expect=1).stdout
    )
    user.write({"pyproject.toml": "[tool.bundle.check]\ndeny = ['lab/*']"})
    assert "lab/tiny is denied" in user.bundle("check", "new.tar.gz", expect=1).stdout


def test_a_model_that_is_a_package_is_pinned(user, install, index):
    for name in ("spacy", "en_core_web_sm", "de_core_news_sm"):
        make_wheel(index, name)
    install("spacy", "en_core_web_sm", "de_core_news_sm")
    user.write({"main.py": "import spacy\ndef run(name='en_core_web_sm'): spacy.load(name)"})
    assert pins(user.manifest()).keys() == {"spacy", "en_core_web_sm"}
    assert "fr_core_news_sm" in user.refused("run", "main:run", "--arg", "name=fr_core_news_sm")


LARGE = 10**9
SHARDED = dict.fromkeys(["config.json", "model.safetensors.index.json", "demo.png"], 1) | dict.fromkeys(
    [
        *("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "pytorch_model.bin"),
        *("consolidated.safetensors", "original/consolidated.pth", "checkpoint-500/model.safetensors"),
    ],
    LARGE,
)  # fmt: skip
DIFFUSERS = {"model_index.json": 1} | dict.fromkeys(
    [
        *("whole.safetensors", "whole.ckpt", "vae/diffusion_pytorch_model.bin"),
        *(f"unet/diffusion_pytorch_model{end}" for end in (".bin", ".safetensors", ".fp16.safetensors")),
    ],
    LARGE,
)  # fmt: skip


@pytest.mark.parametrize(
    ("sizes", "files", "weights"),
    [
        (SHARDED, Files("weights"), "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"),
        (SHARDED, Files("weights", "bin"), "pytorch_model.bin"),
        (SHARDED, Files("settings"), ""),
        (SHARDED, Files("weights", subfolder="checkpoint-500"), "checkpoint-500/model.safetensors"),
        (DIFFUSERS, Files("weights"), "unet/diffusion_pytorch_model.safetensors vae/diffusion_pytorch_model.bin"),
        (DIFFUSERS, Files("weights", variant="fp16"), "unet/diffusion_pytorch_model.fp16.safetensors vae/diffusion_pytorch_model.bin"),
        (DIFFUSERS, Files("weights", subfolder="vae"), "vae/diffusion_pytorch_model.bin"),
        ({"config.json": 1, "net.pth": LARGE}, Files("weights"), "net.pth"),
    ],
)  # fmt: skip
def test_only_one_format_of_the_weights_is_needed(sizes, files, weights):
    settings = {name for name in sizes if name.endswith(".json")}
    assert needed(sizes, files, {}) == settings | set(weights.split())
