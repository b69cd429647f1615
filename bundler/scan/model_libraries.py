"""The libraries that download models and data sets, and the calls that make them do it."""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple

# model, settings: a repository of the Hub, with or without its weights. file, snapshot: the files
# of one that the call names. dataset: one that `datasets` loads. lookup: the library knows which
# repository the call means. cache: the library keeps the files in a folder. package: it is one.
Kind = Literal["model", "settings", "file", "snapshot", "dataset", "lookup", "cache", "package"]


class Loader(NamedTuple):
    pattern: str  # For the function's dotted name.
    kind: Kind
    argument: tuple[int | str, ...] = ()  # The position or the keywords that name the model.
    library: str = "hub"  # As in `bundle_runner.downloads.libraries`.
    organization: str = ""  # The owner of a name that has none.


_NAME = (0, "pretrained_model_name_or_path", "model_name_or_path", "model_name", "model_id")
_HAS_NO_WEIGHTS = r"\w*(Tokenizer(Fast)?|Config|Processor(Fast)?|Extractor|Scheduler)"
_SENTENCES = r"sentence_transformers\.(\w+\.)*"
_LOADERS = (
    Loader(rf"[\w.]+\.{_HAS_NO_WEIGHTS}\.from_pretrained", "settings", (*_NAME, "identifier")),
    Loader(r"peft\.Peft\w*Model\w*\.from_pretrained", "model", (1, "model_id")),
    Loader(r"[\w.]+\.from_pretrained", "model", _NAME),
    Loader(r"transformers\.(pipelines\.)?pipeline", "lookup", (1, "model")),
    Loader(
        rf"{_SENTENCES}SentenceTransformer", "model", _NAME, organization="sentence-transformers"
    ),
    Loader(rf"{_SENTENCES}CrossEncoder", "model", _NAME, organization="cross-encoder"),
    Loader(rf"{_SENTENCES}(SparseEncoder|Transformer)", "model", _NAME),
    Loader(r"vllm\.LLM", "model", (0, "model")),
    Loader(r"timm\.(\w+\.)*create_model", "lookup", (0, "model_name")),
    Loader(r"huggingface_hub\.(\w+\.)?hf_hub_download", "file", (0, "repo_id")),
    Loader(r"huggingface_hub\.(\w+\.)?snapshot_download", "snapshot", (0, "repo_id")),
    Loader(r"datasets\.(load\.)?load_dataset(_builder)?", "dataset", (0, "path")),
    Loader(r"torch\.hub\.load", "cache", (0, "repo_or_dir"), "torch"),
    Loader(
        r"torch\.(hub\.load_state_dict_from|utils\.model_zoo\.load)_url",
        "cache",
        (0, "url"),
        "torch",
    ),
    Loader(
        r"torchvision\.models\.([a-z]\w*\.)?(?!list_|get_\w*weight)[a-z]\w*", "cache", (0,), "torch"
    ),
    Loader(r"nltk\.download", "cache", (0, "info_or_id"), "nltk"),
    Loader(
        r"nltk\.(\w+\.)*((word|sent)_tokenize|pos_tag|WordNetLemmatizer|SentimentIntensityAnalyzer)",
        "cache",
        (),
        "nltk",
    ),
    Loader(r"nltk\.corpus\.[a-z]\w*\.\w+", "cache", (), "nltk"),
    Loader(
        r"tiktoken\.(\w+\.)?(get_encoding|encoding_for_model)",
        "cache",
        (0, "encoding_name", "model_name"),
        "tiktoken",
    ),
    Loader(r"sklearn\.datasets\.(\w+\.)?fetch_\w+", "cache", (0, "name"), "sklearn"),
    Loader(
        r"(tensorflow\.)?keras\.datasets\.\w+\.(load_data|get_word_index)", "cache", (), "keras"
    ),
    Loader(r"(tensorflow\.)?keras\.applications\.(\w+\.)?[A-Z]\w+", "cache", (), "keras"),
    Loader(r"(tensorflow\.)?keras\.utils\.get_file", "cache", (0, "fname"), "keras"),
    Loader(r"spacy\.load", "package", (0, "name")),
)
# The keywords that decide what is downloaded. No other is kept, since one may be a token.
_KEYWORDS = """
    task tokenizer revision subfolder variant use_safetensors gguf_file backend filename repo_type
    allow_patterns ignore_patterns name data_files data_dir streaming pretrained weights source
    model weights_backbone file_name model_dir download_dir data_home data_id version subset alpha
    include_top input_shape origin extract untar archive_format cache_subdir file_hash label_mode
    path cache_dir
"""
KEYWORDS = frozenset(_KEYWORDS.split())


@functools.cache
def loader_of(name: str) -> Loader | None:
    return next((each for each in _LOADERS if re.fullmatch(each.pattern, name)), None)
