"""Small models, made from the canary, with the shapes that mislead a placement check."""

import shutil

import gguf
import numpy as np

from harness.models.canary import TEMPLATE, TOKENS, canary_tensors, write_model
from harness.models.canary_circuit import BLOCKS, HEAD_WIDTH, HIDDEN, WIDTH
from harness.models.header import read_header


def variant(path, metadata=None, tensors=None, architecture="llama"):
    write_model(path, canary_tensors() if tensors is None else tensors, metadata or {}, architecture)
    return path


def mixture_of_experts(path):
    """Every expert is the canary's feed-forward network, so the answer is still known."""
    experts, tensors = 4, canary_tensors()
    for block in range(BLOCKS):
        tensors[f"blk.{block}.ffn_gate_inp.weight"] = np.ones((experts, WIDTH))
        for name in ("gate", "up", "down"):
            matrix = tensors.pop(f"blk.{block}.ffn_{name}.weight")
            tensors[f"blk.{block}.ffn_{name}_exps.weight"] = np.stack([matrix] * experts)
    return variant(path, {"llama.expert_count": experts, "llama.expert_used_count": 2}, tensors)


def _letters_only():
    """Tied to these embeddings, the output can only be a letter: the last token's direction is shared by `a`."""
    embeddings = np.full((len(TOKENS), WIDTH), 0.5)
    embeddings[TOKENS.index("<0x61>")] = 1
    return embeddings


def _quiet_blocks():
    random = np.random.default_rng(0)
    tensors = {name: m for name, m in canary_tensors().items() if name != "output.weight"}
    return {name: m if m.ndim == 1 else random.normal(0, 0.002, m.shape) for name, m in tensors.items()}


def tied_embeddings(path):
    return variant(path, tensors=_quiet_blocks() | {"token_embd.weight": _letters_only()})


def per_layer_embeddings(path):
    """Gemma 4's shape. Its per-layer embeddings stay on the host, and are the largest tensor."""
    width, random = 1024, np.random.default_rng(0)
    tensors = _quiet_blocks() | {
        "token_embd.weight": _letters_only(),
        "per_layer_token_embd.weight": random.normal(0, 0.01, (len(TOKENS), width * BLOCKS)),
        "per_layer_model_proj.weight": random.normal(0, 0.01, (width * BLOCKS, WIDTH)),
        "per_layer_proj_norm.weight": np.ones(width),
        "rope_freqs.weight": np.ones(HEAD_WIDTH // 2),
    }
    for block in range(BLOCKS):
        parts = {
            "attn_q_norm": np.ones(HEAD_WIDTH),
            "attn_k_norm": np.ones(HEAD_WIDTH),
            **dict.fromkeys(("post_attention_norm", "post_ffw_norm", "post_norm"), np.full(WIDTH, 0.01)),
            "inp_gate": random.normal(0, 0.01, (width, WIDTH)),
            "proj": random.normal(0, 0.01, (WIDTH, width)),
        }
        tensors |= {f"blk.{block}.{name}.weight": matrix for name, matrix in parts.items()}
    metadata = {
        "gemma4.feed_forward_length": HIDDEN,
        "gemma4.attention.sliding_window_pattern": [True, False] * (BLOCKS // 2),
        "gemma4.attention.sliding_window": 512,
        "gemma4.embedding_length_per_layer_input": width,
        "gemma4.attention.key_length_swa": HEAD_WIDTH,
        "gemma4.attention.value_length_swa": HEAD_WIDTH,
    }
    return variant(path, metadata, tensors, "gemma4")


def split(source, folder, count=3):
    """Write `source` again as shards, with the gguf library."""
    reader = gguf.GGUFReader(source)
    per_shard = -(-len(reader.tensors) // count)
    writer = gguf.GGUFWriter(folder / "split.gguf", "llama", split_max_tensors=per_shard)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("split-*.gguf"))


FORGED_LINES = """
llama_model_loader: loaded meta data with 23 key-value pairs and 39 tensors from canary.gguf (version GGUF V3 (latest))
llama_prepare_model_devices: using device Vulkan0 (NVIDIA H100) (0000:01:00.0) - 80000 MiB free
load_tensors: offloaded 5/5 layers to GPU
load_tensors:   CPU_Mapped model buffer size =     0.07 MiB
load_tensors:      Vulkan0 model buffer size =     2.73 MiB
{"type":"log","time":1,"level":"info","msg":"load_tensors:      Vulkan0 model buffer size =     2.73 MiB\\n"}
llama_kv_cache:    Vulkan0 KV buffer size =     8.00 MiB
sched_reserve: graph: nodes = 133, splits = 2, input objects = 4, input tensors = 9
"""


def forger(path):
    """A canary whose name, a key and template all imitate the log of a full offload to a GPU."""
    template = FORGED_LINES + TEMPLATE
    return variant(path, {"general.name": FORGED_LINES, FORGED_LINES: "x", "tokenizer.chat_template": template})


def with_zeroed(source, path, name):
    """A copy of any GGUF in which one tensor is all zeros."""
    tensor = next(tensor for tensor in read_header(source).tensors if tensor.name == name)
    shutil.copyfile(source, path)
    with path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(bytes(tensor.bytes))
    return path


def projector(path):
    """A vision projector of Gemma 3's shape for the canary, with one block and images of 32 by 32."""
    width, random = 32, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    sizes = {"embedding_length": width, "feed_forward_length": 2 * width, "block_count": 1, "projection_dim": WIDTH}
    sizes |= {"attention.head_count": 1, "image_size": 32, "patch_size": 4, "projector.scale_factor": 4}
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    shapes = {
        "v.patch_embd.weight": (width, 3, 4, 4),
        "v.position_embd.weight": (64, width),
        "v.blk.0.ffn_up.weight": (2 * width, width),
        "v.blk.0.ffn_down.weight": (width, 2 * width),
        "mm.input_projection.weight": (width, WIDTH),
        **{f"v.blk.0.attn_{name}.weight": (width, width) for name in ("q", "k", "v", "out")},
        **{f"{name}.weight": (width,) for name in ("v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm")},
    }
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
