"""What a planted driver bug does to the logits of a real model."""

import os
import subprocess
from functools import cached_property

import gguf
import httpx
import numpy as np

from benchmarks.common import harness
from harness import load_recipe
from harness.system.files import replacing
from tests.support.broken_driver import build
from tests.support.servers import llama_server

# Of a longer prompt, the broken driver gets only the end. The rest is computed once, and its KV cache restored.
LONGEST_PROMPT, PROMPT_END = 512, 24
EXPERTS, USED_EXPERTS = 4, 2
VOCABULARY = 49152
TEXT = (
    "The night train left the valley at ten, with 41 passengers and a van of apples. At the second bridge the "
    "driver slowed, because the river had risen all week and nobody had walked the line since Monday. "
)


def error(healthy, broken):
    """The normalized mean squared error, as llama.cpp's tests define it, of the worst token."""
    errors = ((healthy - broken) ** 2).sum(axis=1) / (healthy**2).sum(axis=1)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def describe(work):
    parts = {
        "SmolLM2 cut into experts (generated)" if work.experts else "SmolLM2": True,
        work.weights.upper(): True,
        f"{work.sequences} sequences": work.sequences > 1,
        f"{work.tokens:,} tokens": True,
        f"{work.cache.upper()} cache": work.cache != "f16",
        "no flash attention": not work.flash_attention,
    }
    return ", ".join(part for part, applies in parts.items() if applies)


class Probe:
    """Gets logits from llama-server on lavapipe. Models and healthy logits are kept in `store`.

    Lavapipe is slow, so it gets only the model's last `blocks` blocks, and the output layer stays on the CPU.
    """

    def __init__(self, binaries, store, folder, blocks):
        self.binaries, self.store, self.folder, self.blocks = binaries, store, folder, blocks

    def effect(self, bug):
        log = self.folder / "dispatches.log"
        log.write_text("")
        healthy = self._healthy(bug.work)
        broken = self._logits(bug.work, LD_PRELOAD=str(build(bug, self.folder)), BROKEN_DRIVER_LOG=str(log))
        return {"error": error(healthy, broken), "dispatches": log.read_text().count("broken ")}

    def _file(self, work, suffix):
        return self.store / ("-".join(map(str, (self.blocks, *vars(work).values()))) + suffix)

    def _healthy(self, work):
        path = self._file(work, ".npy")
        if not path.exists():
            with replacing(path) as partial, partial.open("wb") as file:
                np.save(file, self._logits(work))
        return np.load(path)

    def _logits(self, work, **variables):
        env = {**os.environ, **load_recipe("vulkan-software").run.env, **variables}
        flags = {
            "--gpu-layers": self.blocks + 1,
            "--override-tensor": "token_embd=CPU",
            "--slot-save-path": self.store,
            "--ctx-size": 2304,
            "--batch-size": 2304,
            "--ubatch-size": work.micro_batch,
            "--parallel": work.sequences,
            "--flash-attn": "on" if work.flash_attention else "off",
            "--cache-type-k": work.cache,
            "--cache-type-v": work.cache,
            "--cache-ram": 0,
            "--fit": "off",
            "--threads": 1,
        }
        args = ["--no-op-offload", "--no-warmup", *(str(word) for pair in flags.items() for word in pair)]
        with (
            llama_server(self.binaries, self._model(work), self.folder / "server.log", *args, env=env) as url,
            httpx.Client(base_url=url, trust_env=False, timeout=None) as client,
        ):
            tokens = client.post("/tokenize", json={"content": TEXT * 60}).json()["tokens"]
            if work.tokens > LONGEST_PROMPT:
                _restore(client, tokens[: work.tokens - PROMPT_END], self._file(work, ".kv"), compute=not variables)
            # Sequences differ in text and in length, so that neither keys nor masks can stand in for each other.
            spans = [(20 * index, 20 * index + work.tokens + 2 * index) for index in range(work.sequences)]
            steps = ([tokens[start : end + decoded] for start, end in spans] for decoded in (0, 1))
            return np.concatenate([_last_logits(client, prompts) for prompts in steps])

    def _model(self, work):
        path = self.store / f"{'experts' if work.experts else work.weights}.gguf"
        if path.exists():
            return path
        with replacing(path) as partial:
            if work.experts:
                _cut_into_experts(self._original, partial)
            else:
                self._quantize(work.weights, partial)
        return path

    def _quantize(self, weights, path):
        """Only ffn_down has rows that fit a K type's blocks of 256, so every quantized type goes there alone."""
        floats = weights in ("f16", "bf16")
        choice, base = ([], weights) if floats else (["--tensor-type", f"ffn_down={weights}"], "q8_0")
        argv = [self.binaries / "llama-quantize", *choice, self._original, path, base]
        subprocess.run(argv, check=True, capture_output=True)

    @cached_property
    def _original(self):
        model = load_recipe("smollm2").model
        return harness(self.folder, "model", f"hf:{model.hf}@{model.revision}", "--bin-dir", self.binaries)["path"]


def _restore(client, prompt, path, compute):
    if compute:
        _last_logits(client, [prompt])
    for action in ("save", "restore") if compute else ("restore",):
        client.post("/slots/0", params={"action": action}, json={"filename": path.name}).raise_for_status()


def _last_logits(client, prompts):
    """The server gives log-probabilities, which are the logits less a constant. So both sides are centred."""
    request = {"prompt": prompts, "n_predict": 1, "n_probs": VOCABULARY, "cache_prompt": True, "temperature": 0}
    # A broken model's first choice may be half a character, for which the server would report nothing.
    answers = client.post("/completion", json={**request, "logit_bias": [["a", 1000]]}).raise_for_status().json()
    logits = np.full((len(prompts), VOCABULARY), np.nan)
    for row, answer in zip(logits, answers if len(prompts) > 1 else [answers], strict=True):
        for entry in answer["completion_probabilities"][0]["top_logprobs"]:
            row[entry["id"]] = entry["logprob"]
    logits = np.maximum(logits, np.log(np.finfo(np.float32).tiny))
    return logits - logits.mean(axis=1, keepdims=True)


def _cut_into_experts(source, path):
    """No trained mixture is small enough. Here each expert is a slice of a feed-forward network; routers are random."""
    reader, writer, random = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = field.contents() // EXPERTS if name == "llama.feed_forward_length" else field.contents()
            writer.add_key_value(name, value, field.types[0])
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(USED_EXPERTS)
    for tensor in reader.tensors:
        name, values = tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)
        if "ffn_norm" in name:
            router = random.normal(0, 0.2, (EXPERTS, len(values)))
            writer.add_tensor(name.replace("ffn_norm", "ffn_gate_inp"), router.astype(np.float32))
        elif "ffn_" in name:
            name = name.replace(".weight", "_exps.weight")
            values = np.stack(np.split(values, EXPERTS, axis=int("ffn_down" in name)))
        writer.add_tensor(name, values.astype(np.float32 if values.ndim == 1 else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
