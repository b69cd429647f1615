"""What is taken for a credential, and what is not."""

import base64
import pickle
import random

import pytest

from bundler.project.secrets import find_tokens, looks_secret

BODY = "q7Rw2ZpL9vKd4TnB6yHs3MfC8gJx5VaE1uWo"
TOKENS = [
    "ghp_" + BODY,
    "hf_" + "qRwZpLvKdTnByHsMfCgJxVaEuWoqRwZpLv",
    "sk-" + "proj-" + BODY,
    "sk-" + BODY + BODY[:12],
    "AKIA" + "Q7RW2ZPL5VKD4TNB",
    "ASIA" + "Q7RW2ZPL5VKD4TNB",
    "AIza" + BODY[:35],
    "postgres://app:" + "swordfish@db.lab.ch/runs",
    "-----BEGIN PRIVATE " + "KEY-----" + BODY.join(["\\n", "\\n"]),
]


@pytest.mark.parametrize("token", TOKENS, ids=range(len(TOKENS)))
def test_a_token_is_found_once_wherever_the_chunks_end(token):
    text = ("filler\n" * 200 + f"x = '{token}'\n" + "filler\n" * 200).encode()
    for cut in range(900, 2000, 7):
        assert [line for line, _ in find_tokens([text[:cut], text[cut:]])] == [201]
    assert any(find_tokens([pickle.dumps(token)]))


def test_data_and_placeholders_are_no_tokens():
    noise = random.Random(0).randbytes(1 << 20)
    lines = [
        "MKT" + "AKIAQRWLPLVKDTNHYHSM" + "FCG",
        *(start + "QRWLPLVKDTNHYHSM" for start in ("AKIA", "ASIA")),
        "ASIAPACIFIC2024SALES",
        "aws_access_key_id = AKIAIOSFODNN7EXAMPLE",
        "hf_" + "x" * 34,
        "hf_" + "loadPretrainedModelFromLocalFolder",
        "Zm9v" + "AIza" + BODY + "Zm9v",
        "task-" + "3f2a9c81d7" * 4,
        *(f"postgres://user:{word}@db.lab.ch" for word in ("password", "${DB_PASS}", "<secret>")),
        "amqp://guest:guest@localhost",
    ]
    for content in (noise, base64.encodebytes(noise), *map(str.encode, lines)):
        assert list(find_tokens([content[:600], content[600:]])) == []


def test_a_variable_is_a_secret_by_its_name_and_value():
    secret = "WANDB_KEY DB_PASS PGPASSWORD MYSQL_PWD HF_TOKEN AWS_SECRET_ACCESS_KEY api-key apiKey"
    assert [name for name in secret.split() if not looks_secret(name, "swordfish")] == []
    assert looks_secret("ACME_KEY", BODY)
    assert looks_secret("ANYTHING", TOKENS[0])
    plain = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "4096",
        "NUM_PASSES": "3",
        "SORT_KEY": "created_at",
        "LABEL_KEY": "cell_type_2",
        "CACHE_KEY": BODY,
        "EOS_TOKEN": "endoftext",
        "PWD": "/no/where",
        "HF_TOKEN_PATH": "/x",
        "HF_TOKEN": "",
        "SSH_AUTH_SOCK": "/tmp/a",
        "USE_AUTH_TOKEN": "true",
        "SECRETS_DIR": "vault",
    }
    assert [name for name, value in plain.items() if looks_secret(name, value)] == []
