"""Small models with random weights, one of each kind that is not a chat model, and files that go beside a model."""

import gguf
import numpy as np

from harness.models.canary import TOKENS
from harness.models.canary_circuit import BLOCKS, HEAD_WIDTH, HEADS, HIDDEN, WIDTH
from tests.support.models import variant

_MEAN, _RANK = 1, 4
_MATRICES = {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}


def _random(shapes):
    """A norm's weights are ones."""
    random = np.random.default_rng(0)
    return {
        name: np.ones(shape) if name.endswith("norm.weight") else random.normal(0, 0.05, shape)
        for name, shape in shapes.items()
    }


def _bert(path, pooling, more):
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "position_embd.weight": (512, WIDTH)}
    layers = {**dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH)), **_MATRICES}
    layers |= dict.fromkeys(("attn_output_norm", "layer_output_norm"), (WIDTH,))
    parts = {f"blk.{block}.{name}": shape for block in range(BLOCKS) for name, shape in layers.items()}
    for name, shape in (parts | {"token_embd_norm": (WIDTH,)} | more).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    metadata = {"bert.context_length": 512, "bert.attention.layer_norm_epsilon": 1e-12, "bert.pooling_type": pooling}
    metadata |= {"bert.attention.causal": False, "tokenizer.ggml.token_type_count": 2}
    return variant(path, metadata, _random(shapes), "bert")


def embedding(path):
    return _bert(path, _MEAN, {})


def rerank(path):
    return _bert(path, _RANK, {"cls": (WIDTH, WIDTH), "cls.output": (1, WIDTH)})


def encoder_decoder(path):
    """It can only write the letter `a`."""
    shapes = {"token_embd": (len(TOKENS), WIDTH), "enc.output_norm": (WIDTH,), "dec.output_norm": (WIDTH,)}
    for side, attentions in (("enc", ["attn"]), ("dec", ["attn", "cross_attn"])):
        layers = {"ffn_norm": (WIDTH,), "attn_rel_b": (32, HEADS), **_MATRICES}
        layers |= {f"{kind}_{name}": (WIDTH, WIDTH) for kind in attentions for name in "qkvo"}
        layers |= {f"{kind}_norm": (WIDTH,) for kind in attentions}
        shapes |= {f"{side}.blk.{block}.{name}": shape for block in range(BLOCKS) for name, shape in layers.items()}
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()})
    tensors["token_embd.weight"] += 100
    tensors["output.weight"] = np.zeros((len(TOKENS), WIDTH))
    tensors["output.weight"][TOKENS.index("<0x61>")] = 1
    metadata = {"t5.attention.relative_buckets_count": 32, "t5.decoder_start_token_id": 0}
    metadata |= {"t5.attention.key_length": HEAD_WIDTH, "t5.attention.value_length": HEAD_WIDTH}
    return variant(path, metadata, tensors, "t5")


def random_llama(path, metadata=None, change=lambda tensors: None):
    """Unlike the canary's, its logits move with every input. It writes only letters."""
    layers = {**dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH)), **_MATRICES}
    layers |= {"ffn_gate": (HIDDEN, WIDTH), "attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{block}.{name}": shape for block in range(BLOCKS) for name, shape in layers.items()}
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()})
    letters = [TOKENS.index(f"<0x{code:02X}>") for code in range(ord("a"), ord("z") + 1)]
    tensors["output.weight"][letters] *= 20
    change(tensors)
    return variant(path, metadata, tensors)


def completion(path):
    random_llama(chat := path.with_suffix(".chat"))
    reader, writer = gguf.GGUFReader(chat), gguf.GGUFWriter(path, "llama")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", "tokenizer.chat_template")):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return _write(writer, path)


def adapter(path):
    """It changes the canary too little to change its answer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_string("general.type", "adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 1)
    for name, shape in (("lora_a", (32, WIDTH)), ("lora_b", (WIDTH, 32))):
        writer.add_tensor(f"blk.0.attn_q.weight.{name}", np.full(shape, 1e-5, np.float32))
    return _write(writer, path)


def control_vector(path):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_tensor("direction.1", np.full(WIDTH, 1e-6, np.float32))
    return _write(writer, path)


def _write(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
