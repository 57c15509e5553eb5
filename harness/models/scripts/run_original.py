"""A script: what transformers computes from a folder's weights. Its arguments are FOLDER, a JSON file, and OUTPUT."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main(folder: str, job_file: str, output: str) -> None:
    import torch
    import transformers

    job = json.loads(Path(job_file).read_text())
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # An embedding model has no use for the head that its checkpoint names.
    kind = transformers.AutoModel if "texts" in job else getattr(transformers, config.architectures[0])
    if "texts" in job and config.is_encoder_decoder:
        kind = transformers.AutoModelForTextEncoding
    model = kind.from_pretrained(folder, dtype=torch.float32, use_safetensors=True).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with torch.inference_mode():
        if "texts" in job:
            states = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in job["texts"])
            rows = torch.stack([_pooled(each, job["pooling"]) for each in states])
        elif "documents" in job:
            # llama.cpp gives both texts of a pair the token type 0, whatever the GGUF holds.
            options = {"return_tensors": "pt", "return_token_type_ids": False}
            pairs = (tokenizer(job["query"], each, **options) for each in job["documents"])
            rows = torch.stack([model(**each).logits[0, 0] for each in pairs])[None]
        elif config.is_encoder_decoder:
            read = tokenizer(job["prompt"], return_tensors="pt").input_ids
            rows = model(input_ids=read, decoder_input_ids=torch.tensor([job["tokens"]])).logits[0]
        else:
            rows = model(input_ids=torch.tensor([job["tokens"]])).logits[0]
    np.save(output, rows.float().numpy())


def _pooled(states: Any, pooling: str) -> Any:
    return {"cls": states[0], "lasttoken": states[-1]}.get(pooling, states.mean(0))


if __name__ == "__main__":
    main(*sys.argv[1:])
