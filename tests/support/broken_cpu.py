"""llama.cpp's CPU backend for AVX2, with planted bugs.

One patch puts all bugs of the code into one build, and the variable PLANTED_BUG turns one on. A wrong table is made by
changing bytes in a copy of the library.
"""

import shutil
from typing import NamedTuple

import numpy as np

from tests.support.planting import write_edits

FOLDER = "ggml/src/ggml-cpu"
_SWITCH = """
#include <stdlib.h>
#include <string.h>
#define BUG(name) __extension__({ static int on = -1; \\
    if (on < 0) on = !strcmp(getenv("PLANTED_BUG") ?: "", name); on; })
"""
_QUANTS, _REPACKED, _OPS = "arch/x86/quants.c", "arch/x86/repack.cpp", "ops.cpp"


class Bug(NamedTuple):
    name: str
    shown_by: str
    """A weight type, or `attention`, and then any flags with which a real model meets the bug."""
    file: str
    after: str
    """The first `right` after this text is changed."""
    right: str | bytes
    wrong: str | bytes
    """`{}` stands for the right text, and `@` for whether the bug is on."""

    @property
    def part(self):
        return self.shown_by.split()[0]


def _table(name, shown_by, right, index, value):
    wrong = [*right[:index], value, *right[index + 1 :]]
    return Bug(name, shown_by, "", "", *(np.array(each).astype(np.int8).tobytes() for each in (right, wrong)))


def _dot(name, kind, right, wrong, flags=""):
    return Bug(name, f"{kind.upper()} {flags}", _QUANTS, f"void ggml_vec_dot_{kind}_q8_", right, wrong)


_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_ONE_QUERY = "void ggml_compute_forward_flash_attn_ext_f16_one_chunk"
_TILED = "void ggml_compute_forward_flash_attn_ext_tiled"
_UNFUSED, _AS_STORED = "attention -fa off", "--no-repack"

# fmt: off
BUGS = {bug.name: bug for bug in (
    _table("iq4_nl-table", "IQ4_NL", _IQ4_NL, 2, -73),
    _table("mxfp4-table", "MXFP4", (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), 11, 3),
    Bug("k-scales-mask", "Q4_K", "", "", b"\x3f" * 4, b"\x3f\x3f\x3f\x1f"),
    _dot("q4_0-offset", "q4_0", "_mm256_set1_epi8( 8 )", "_mm256_set1_epi8(8 - @)", _AS_STORED),
    _dot("q4_1-minimum-sign", "q4_1", "summs += ", "{}(@ ? -1 : 1) * "),
    _dot("q5_0-high-bit-mask", "q5_0", "(char)0xF0", "(char)(@ ? 0xE0 : 0xF0)"),
    _dot("q5_1-last-block", "q5_1", "ib < nb", "{} - @"),
    _dot("q8_0-block-scale", "q8_0", "(x[ib].d)", "(x[ib - (@ && ib == 7)].d)"),
    _dot("iq4_nl-odd-block", "iq4_nl", "sumf += d * (sumi1 + sumi2)", "if (!@) {}", _AS_STORED),
    _dot("q2_k-minimum-sign", "q2_K", "dmin = -", "dmin = (@ ? 1 : -1) * "),
    _dot("q3_k-scale-offset", "q3_K", "_mm_set1_epi8(32)", "_mm_set1_epi8(32 - @)"),
    _dot("q4_k-nibble-mask", "q4_K", "_mm256_set1_epi8(0xF)", "_mm256_set1_epi8(0xF - @)", _AS_STORED),
    _dot("q5_k-high-bit-mask", "q5_K", "hmask = mone", "hmask = @ ? _mm256_set1_epi8(2) : mone"),
    _dot("q6_k-high-bits-mask", "q6_K", "m15 = _mm256_set1_epi8(15)", "m15 = _mm256_set1_epi8(15 - @)"),
    _dot("iq4_xs-scale-offset", "iq4_xs", "0x30)) - 32", "{} + @"),
    _dot("iq3_s-one-sign", "iq3_s", "_mm256_cmpeq_epi8(aux256, mask2)",
         "_mm256_and_si256({}, _mm256_set_epi64x(-1, -1, -1, @ ? -256 : -1))"),
    Bug("activations-maximum", "Q5_0", _QUANTS, "void quantize_row_q8_0",
        "maxAbs = _mm256_max_ps( maxAbs, _mm256_andnot_ps( signBit, v3 ) )", "if (!@) {}"),
    Bug("repacked-q4_0-token", "Q4_0", _REPACKED, "void ggml_gemv_q4_0_8x8", "-7, -8, 7", "-7, @ ? -7 : -8, 7"),
    Bug("repacked-q4_0-batch", "Q4_0", _REPACKED, "void ggml_gemm_q4_0_8x8", "3, 2, 1, 0", "3, 2, @ ? -1 : 1, 0"),
    Bug("repacked-q4_k-batch", "Q4_K", _REPACKED, "void ggml_gemm_q4_K_8x8",
        "static const uint32_t kmask1 = 0x3f3f3f3f", "const uint32_t kmask1 = @ ? 0x3f3f1f3f : 0x3f3f3f3f"),
    Bug("repacked-last-rows", "Q4_0", "repack.cpp", "if (nrows > 3)", "iter < nrows", "{} - (@ && nrows > 3)"),
    Bug("repacking-sign", "Q4_0", "repack.cpp", "block_q4_0x8 make_block_q4_0x8", "elems ^= xor_mask", "{} ^ (@ << 3)"),
    Bug("tiled-q3_k-offset", "Q3_K", "tiled/tiled.cpp", "const block_q3_K * rows", "scales[s] - 32", "{} + @"),
    Bug("sgemm-q4_0-offset", f"Q4_0 {_AS_STORED}", "llamafile/sgemm.cpp", "inline __m256i load(const block_q4_0",
        "_mm256_set1_epi8(8)", "_mm256_set1_epi8(8 - @)"),
    Bug("flash-token-rescale", "attention", _OPS, _ONE_QUERY, "S = S*ms + vs", "S = S*(@ ? 1 : ms) + vs"),
    Bug("flash-token-2048-keys", "attention", _OPS, _ONE_QUERY, "ic < ic_end", "{} && !(@ && ic >= 2048)"),
    Bug("flash-batch-mask", "attention", _OPS, _TILED, "mp_row[ic + tk]", "mp_row[ic + (@ ? tk & ~1 : tk)]"),
    Bug("flash-batch-last-key", "attention", _OPS, _TILED, "const char * v_data",
        "if (@ && tk + 1 == kv_tile) break; {}"),
    Bug("flash-merge-scale", "attention", _OPS, "void ggml_flash_attn_ext_reduce_partials",
        "expf(M_chunk - M_new)", "(@ ? 1 : {})"),
    Bug("flash-quantized-values", "attention -ctk q4_0 -ctv q4_0", _OPS, _ONE_QUERY,
        "ggml_vec_mad_f32(DV, VKQ32, V32, vs)", "ggml_vec_mad_f32(DV - 8 * @, VKQ32, V32, vs)"),
    Bug("softmax-mask-shift", _UNFUSED, _OPS, "void ggml_compute_forward_soft_max_f32",
        "slope*mp_f32[i]", "slope*mp_f32[i - (@ && i)]"),
    Bug("rope-sign", "attention", _OPS, "void rotate_pairs", "cache[i0 + 1]", "{} * (@ && i0 == 8 ? -1 : 1)"),
)}
# fmt: on


def write_patch(tree, path):
    edits = []
    for bug in (each for each in BUGS.values() if each.file):
        wrong = bug.wrong.replace("{}", bug.right).replace("@", f'BUG("{bug.name}")')
        edits.append((f"{FOLDER}/{bug.file}", bug.after, bug.right, wrong))
    return write_edits(tree, path, _SWITCH, edits)


def build_settings(tree, folder):
    """Without GGML_NATIVE, llama.cpp is built for AVX2 on any x86-64 host."""
    return [f"source.patches=[{write_patch(tree, folder / 'bugs.patch')}]", "build.options.GGML_NATIVE=OFF"]


def planted(bug, bin_dir, folder, library="libggml-cpu.so"):
    """Return the folder of binaries, and the variables, that have the bug."""
    if bug.file:
        return bin_dir, {"PLANTED_BUG": bug.name}
    copy = shutil.copytree(bin_dir, folder / bug.name, symlinks=True)
    data = (copy / library).read_bytes()
    assert bug.right in data
    (copy / library).write_bytes(data.replace(bug.right, bug.wrong))
    return copy, {}
