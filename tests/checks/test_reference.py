"""The reference in NumPy: its cache, its agreement with transformers, and the room that it leaves for rounding."""

import numpy as np
import pytest

from harness.features.arithmetic.checks import plan
from harness.features.arithmetic.checks.logits import Limits
from harness.features.arithmetic.distances import compare
from harness.features.arithmetic.generated import TEXT, generated_model
from harness.features.arithmetic.reference import Reference, reference_logits
from harness.models.gguf_file import open_unhashed
from harness.schema.observation import ComparedCase
from harness.system import cache
from tests.support.roundings import ROUNDINGS, ROWS, Rounded, blackwell, cpu_8_bits, fp16

TOKENS = [1, *(3 + byte for byte in TEXT.encode())]
SMALL = plan.Design(("F16", "Q4_K"), width=256, heads=4, kv_heads=2)


def test_a_damaged_cache_is_computed_again():
    model, sequences = open_unhashed(generated_model(SMALL)), [TOKENS[:9], TOKENS[20:25]]
    first = reference_logits(model, sequences)
    (path,) = cache.folder("generated").glob("*.npz")
    whole = path.read_bytes()
    for damaged in (b"", whole[:5000], whole[:5000] + bytes(50) + b"\x7f" * 50 + whole[5100:]):
        path.write_bytes(damaged)
        assert all(map(np.array_equal, reference_logits(model, sequences), first))
    assert not np.array_equal(reference_logits(model, [TOKENS[1:10], TOKENS[20:25]])[0], first[0])


def test_sequences_do_not_see_each_other():
    reference = Reference(open_unhashed(generated_model(SMALL)))
    assert reference.logits([TOKENS[:9], TOKENS[20:25]])[1] == pytest.approx(
        reference.logits([TOKENS[20:25]])[0], abs=1e-4
    )


def largest_share(case, rounding):
    model = open_unhashed(generated_model(case.design))
    tokens = [TOKENS[: case.prompt if len(case.design.types) == 1 else ROWS]]
    exact, rounded = (
        each.logits(tokens)[0][-ROWS:] for each in (Reference(model), Rounded(model, rounding, case.cache_types[0]))
    )
    found = ComparedCase(name=case.name, against="reference", cache_type=case.cache_types[0])
    limits = Limits(0.02, frozenset({"BLACKWELL_NATIVE_FP4", "NATIVE_FP8"} if rounding is blackwell else ()))
    errors = compare(exact, rounded, [""] * len(exact), case.design.parts)
    return max((limits.share(found, each), each.part) for each in errors)


def rounded_cases():
    """The CPU has only its own roundings. Two small cases are quick."""
    devices = {(case.design, case.prompt, case.cache_types): case for case in (*plan.FOR_SOFTWARE, *plan.FOR_A_GPU)}
    for case in (plan.QUICK, *devices.values(), *plan.FOR_THE_CPU):
        for rounding in (fp16, cpu_8_bits) if case.side == "cpu" else set(ROUNDINGS) - {cpu_8_bits}:
            marks = () if case.name in ("quick", "tails") else pytest.mark.long
            yield pytest.param(case, rounding, marks=marks, id=f"{case.name}-{case.side}-{rounding.__name__}")


@pytest.mark.parametrize(("case", "rounding"), sorted(rounded_cases(), key=lambda each: each.id))
def test_rounding_stays_within_half_of_the_tolerance(case, rounding):
    share, part = largest_share(case, rounding)
    print(f"{share:.0%} of the tolerance, in {part}")
    assert 0 < share <= 0.5


def _for_transformers(reference, design):
    """Return the weights by transformers' names. It turns the halves of a head together in every architecture."""
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    inner = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.gate"}
    inner |= {f"attn_{each}": f"self_attn.{each[0]}_proj" for each in ("q", "k", "v", "output")}
    inner |= {f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"}
    inner |= {f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")}
    found = {}
    for name in (each.removesuffix(".weight") for each in reference.tensors):
        values, (*_, block, part) = reference.weights(name), f".{name}".split(".")
        if part in ("attn_q", "attn_k") and design.architecture == "llama":
            values = values.reshape(-1, design.head_size // 2, 2, design.width).swapaxes(1, 2).reshape(values.shape)
        if part == "ffn_gate_exps":
            up = reference.weights(name.replace("gate", "up"))
            found[f"model.layers.{block}.mlp.experts.gate_up_proj"] = np.concatenate([values, up], axis=1)
        elif part == "ffn_down_exps":
            found[f"model.layers.{block}.mlp.experts.down_proj"] = values
        elif part != "ffn_up_exps":
            found[f"{names.get(name) or f'model.layers.{block}.{inner[part]}'}.weight"] = values
    return found


@pytest.mark.real
@pytest.mark.parametrize(
    ("kind", "design"),
    [("llama", SMALL), ("qwen3", SMALL._replace(architecture="qwen3")), ("mixtral", SMALL._replace(experts=4))],
)
def test_transformers_computes_the_same_logits(kind, design):
    import torch
    import transformers

    reference = Reference(open_unhashed(generated_model(design)))
    weights = _for_transformers(reference, design)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(weights["lm_head.weight"]),
        hidden_size=design.width,
        intermediate_size=design.hidden,
        num_hidden_layers=len(design.types),
        num_attention_heads=design.heads,
        num_key_value_heads=design.kv_heads,
        head_dim=design.head_size,
        rope_theta=1e4,
        rms_norm_eps=1e-6,
        num_local_experts=design.experts,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    with torch.no_grad():
        theirs = model(torch.tensor([TOKENS[:300]])).logits[0].numpy()
    assert theirs[:, plan.FIRST_WORD :].std() > 0.1
    assert np.abs(reference.logits([TOKENS[:300]])[0] - theirs).max() < 1e-3
