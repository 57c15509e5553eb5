"""Servers that a test starts for itself, on loopback."""

import os
import socket
import subprocess
import tarfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import numpy as np
import psutil

from harness import load_recipe
from harness.models.canary_circuit import HIDDEN, WIDTH

CLIENT = """\
import argparse, json, os
from openai import OpenAI

parser = argparse.ArgumentParser()
parser.add_argument("--conversation", type=json.loads)
client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key=os.environ.get("OPENAI_API_KEY", "none"))
answer = client.chat.completions.create(model="model", messages=parser.parse_args().conversation, max_tokens=24)
print(answer.choices[0].message.content)
"""


def write_adapter(path):
    """A LoRA adapter for the canary, which leaves its answer as it is."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor("blk.0.ffn_up.weight.lora_a", np.zeros((4, WIDTH), np.float32))
    writer.add_tensor("blk.0.ffn_up.weight.lora_b", np.zeros((HIDDEN, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def stop(pid):
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()


def llama_server(build, model, log, *args, env=None):
    """Yield the URL of a real llama-server that has loaded `model`."""
    return _serving(build, log, "-m", model, "-c", "2048", *args, env=env)


def router(build, log, *args, env=None):
    return _serving(build, log, *args, env={**os.environ, **(env or {})})


@contextmanager
def _serving(build, log, *args, env):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    argv = [build / "llama-server", "-lv", "4", "--port", str(port), *args]
    with log.open("wb") as file, subprocess.Popen(argv, stdout=file, stderr=file, env=env) as server:
        try:
            while not _healthy(url):
                if server.poll() is not None:
                    raise ChildProcessError(log.read_text()[-2000:])
                time.sleep(0.05)
            yield url
        finally:
            server.kill()


def _healthy(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).status_code == 200
    return False


def write_model_tar(folder):
    """SmolLM2 with a client, as a training service delivers a model."""
    from huggingface_hub import snapshot_download

    model = load_recipe("smollm2").model
    names = ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json"]
    weights = Path(snapshot_download(model.hf, revision=model.revision, allow_patterns=names))
    (folder / "packed.py").write_text(CLIENT)
    files = {f"model/{path.name}": path for name in names for path in sorted(weights.glob(name))}
    with tarfile.open(folder / "model.tar", "w", dereference=True) as archive:
        for name, path in {**files, "model_client.py": folder / "packed.py"}.items():
            # With fixed times, each test run makes the same archive, and the cache does not grow.
            archive.add(path, name, filter=lambda entry: entry.replace(mtime=0, deep=False))
