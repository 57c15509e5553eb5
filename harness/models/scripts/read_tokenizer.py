"""A script: what transformers makes of a folder's tokenizer. Its arguments are FOLDER, TEXTS as JSON, and OUTPUT."""

import json
import sys
import unicodedata
from itertools import product
from pathlib import Path
from typing import Any


def allowed_settings(folder: Path, tokenizer: Any, encoder: Any) -> dict[str, list[int]]:
    """A model's files often disagree about its special tokens, and a converter may follow any of them."""
    configs = [json.loads(path.read_bytes()) for path in folder.glob("*config.json")]
    configs += [each["text_config"] for each in configs if isinstance(each.get("text_config"), dict)]
    ids = {
        "bos": {tokenizer.bos_token_id, tokenizer.cls_token_id},
        "eos": {tokenizer.eos_token_id, tokenizer.sep_token_id},
    }
    adds: dict[str, set[int]] = {"bos": set(), "eos": set()}
    for each in (tokenizer, encoder):
        plain, whole = (each.encode("a", add_special_tokens=is_on) for is_on in (False, True))
        start = whole.index(plain[0]) if plain else len(whole)
        for name, added in (("bos", whole[:start]), ("eos", whole[start + len(plain) :])):
            ids[name] |= set(added)
            adds[name] |= {0, 1} if len(added) > 1 else {len(added)}
    for name, config in product(ids, configs):
        adds[name] |= {int(config[key]) for key in [f"add_{name}_token"] if isinstance(config.get(key), bool)}
        named = config.get(f"{name}_token_id")
        ids[name] |= set(named) if isinstance(named, list) else {named}
    ids["eot"] = ids["eom"] = ids["eos"] | set(encoder.get_added_vocab().values())
    found = {f"{name}_token_id": values for name, values in ids.items()} | {
        f"add_{n}_token": v for n, v in adds.items()
    }
    return {key: sorted(each for each in values if isinstance(each, int)) for key, values in found.items()}


def other_templates(folder: Path) -> list[str]:
    """A vision model's processor has a template of its own, which the converter prefers."""
    found = [json.loads(path.read_bytes()).get("chat_template") for path in folder.glob("chat_template.json")]
    return [each for each in found if isinstance(each, str)]


def first_letters(texts: list[str], encoder: Any) -> list[str]:
    """Return what llama.cpp's WordPiece leaves of each Korean text. Equal ids for the two then prove that fault."""
    model = getattr(getattr(encoder, "backend_tokenizer", None), "model", None)
    if type(model).__name__ != "WordPiece" and not hasattr(encoder, "wordpiece_tokenizer"):
        return []
    korean = (text for text in texts if all("\uac00" <= each <= "\ud7a3" for each in text))
    return ["".join(unicodedata.normalize("NFD", each)[0] for each in text) for text in korean]


def main(folder: str, texts: str, output: str) -> None:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # transformers 5 rebuilds some tokenizers by their class, and drops steps that the model's own file has.
    own = Path(folder, "tokenizer.json")
    encoder = PreTrainedTokenizerFast(tokenizer_file=str(own)) if own.exists() else tokenizer
    added = sorted(encoder.get_added_vocab(), key=encoder.get_added_vocab().get)
    probes = [*json.loads(texts), *("".join(tokens) for tokens in (added[:20], added[-20:]) if tokens)]
    probes += first_letters(json.loads(texts), encoder)
    template = tokenizer.chat_template
    found = {
        "ids": {text: encoder.encode(text, add_special_tokens=False) for text in probes},
        "template": template.get("default") if isinstance(template, dict) else template,
        "other_templates": other_templates(Path(folder)),
        "bos_token": tokenizer.bos_token,
        "eos_token": tokenizer.eos_token,
        "settings": allowed_settings(Path(folder), tokenizer, encoder),
    }
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
