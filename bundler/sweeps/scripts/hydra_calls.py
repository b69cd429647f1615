"""Calls Hydra for a sweep: a pickled request in, and a pickled answer out, until the input ends."""

import pickle
import re
import sys
from typing import Any


def compose(folder: str, name: str, words: list[str]) -> Any:
    """Returns the config as plain data, with Hydra's own settings."""
    import hydra
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(folder, version_base="1.3"):
        made = _compose(name, words)
    return OmegaConf.to_container(made, resolve=False, enum_to_str=True)


def _compose(name: str, words: list[str]) -> Any:
    import hydra

    try:
        return hydra.compose(name, words, return_hydra_config=True)
    except hydra.errors.ConfigCompositionException as error:
        # A group that the defaults list lacks has to be added to it.
        absent = re.findall(r"Could not override '(.*?)'", str(error))
        added = [f"+{word}" if word.partition("=")[0] in absent else word for word in words]
        if added == words:
            raise
    return _compose(name, added)


def unresolvable(values: dict[str, Any], keys: list[str]) -> Any:
    """Returns the first of the keys that no job could resolve, with the reason, or None."""
    from omegaconf import OmegaConf, errors

    try:
        config = OmegaConf.create(values)
    except errors.OmegaConfBaseException as error:
        return str(error.full_key), str(error).splitlines()[0]
    for key in keys:
        try:
            OmegaConf.select(config, key)
        except errors.InterpolationKeyError as error:
            return key, str(error).splitlines()[0]
        except errors.OmegaConfBaseException:  # Resolvers are left to the job.
            continue
    return None


def main() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = pickle.dumps((globals()[function](*arguments), None), 4)
        except Exception as error:
            reply = pickle.dumps((None, str(error).strip() or repr(error)), 4)
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    main()
