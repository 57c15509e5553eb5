"""A script: what transformers makes of a folder's tokenizer. Its arguments are FOLDER, TEXTS as JSON, and OUTPUT."""

import json
import sys
from pathlib import Path


def main(folder: str, texts: str, output: str) -> None:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # transformers 5 rebuilds some tokenizers by their class, and drops steps that the model's own file has.
    own = Path(folder, "tokenizer.json")
    encoder = PreTrainedTokenizerFast(tokenizer_file=str(own)) if own.exists() else tokenizer
    added = sorted(encoder.get_added_vocab(), key=encoder.get_added_vocab().get)
    probes = [*json.loads(texts), *("".join(tokens) for tokens in (added[:20], added[-20:]) if tokens)]
    template = tokenizer.chat_template
    found = {
        "ids": {text: encoder.encode(text, add_special_tokens=False) for text in probes},
        "template": template.get("default") if isinstance(template, dict) else template,
        "bos_token": tokenizer.bos_token,
        "eos_token": tokenizer.eos_token,
    }
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
