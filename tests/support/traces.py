"""Traces, written line by line in the tracer's format."""

import json

BLOCK = ["blk.0.attn_q.weight", "blk.0.ffn_up.weight"]
BODY = [*BLOCK, "output_norm.weight", "output.weight"]
EMBEDDING = ["token_embd.weight"]
LOOKUP = ("GET_ROWS", "CPU", "embd", "token_embd.weight")
MIB = 2**20


def _line(**fields):
    return json.dumps(fields, separators=(",", ":")) + "\n"


def load(buffers, path="m.gguf", model="1", description="NVIDIA L4", stat=None):
    """`buffers` has the names of the tensors in each buffer. Each takes 1 MiB."""
    stamp = {"inode": 1, "bytes": 1, "modified": 1}
    if stat:
        stamp = {"inode": stat.st_ino, "bytes": stat.st_size, "modified": stat.st_mtime_ns}
    lines = [_line(load=model, files=[{"path": str(path), **stamp}], cwd="/")]
    for name, tensors in buffers.items():
        device = {"device": name, "description": description, "tensors": [[tensor, MIB] for tensor in tensors]}
        lines.append(_line(weights=name, bytes=MIB * len(tensors), model=model, slice=False, **device))
    return "".join(lines)


def product(backend, weight=BLOCK[0], node="Qcur-0"):
    return "MUL_MAT", backend, node, weight


def graph(*nodes, tokens=1, kv="CUDA0", models=("1",)):
    head = _line(
        graph="decode" if tokens == 1 else "prompt", tokens=tokens, kv_cache=[kv], models=models, groups=len(nodes)
    )
    return head + "".join(_line(operation=op, backend=on, count=1, node=name, weight=w) for op, on, name, w in nodes)


FULL = load({"CPU_Mapped": EMBEDDING, "CUDA0": BODY}) + graph(LOOKUP, product("CUDA0"))
