"""The canary's weights: a circuit that spells READY only if every operation of a llama graph is right.

Each token of the reply carries one of six states, and the prompt ends with a table of six tokens, one per state.
In every block, three attention heads each pass on a third of the state, and the fourth measures softmax:

    one finds the state's table token by content, in the KV cache of the prompt
    one finds the token itself, in the KV cache that decoding has just written
    one finds the same table token by position, six tokens back, which needs RoPE
    one gives two halves of the table different scores, and adds up the share of one half

The feed-forward network passes the state on if it is above a threshold, and measures SiLU far left of zero. A table
token looks one position ahead. If the mask lets it, the feed-forward network spoils that token for later blocks.

A Hadamard rotation spreads the circuit over the whole residual stream, so that kernels add up numbers and not zeros.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

BLOCKS = 4
WIDTH = 256
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
HIDDEN = 512
STATES = 6
ROPE_BASE = 1e6

# Directions in the residual stream. The states take 8 to 77. The rotation makes a multiple of 32 constant within each
# Q8_0 block, so those directions lose least to quantization.
_IN_TABLE, _CODE, _NOT_IN_TABLE, _SOFTMAX, _SILU, _NOISE = 0, 1, 128, 160, 192, 224
_ANY_TOKEN = [_IN_TABLE, _NOT_IN_TABLE]

# A long stream and small norm weights make every matrix large, so that no Q8_0 scale is subnormal in fp16.
_STREAM_SCALE, _NORM_WEIGHT = 256, 0.25
_KEY_SCALE = 16
_SHARPNESS = 96.0
_STATE_THRESHOLD = 0.6
_LARGEST_STATE = 1.15
_GATE_GAIN = 32.0
_GROUP = 32  # units that fill one Q8_0 block, whose values then share a scale

_MEASURE = 0.5  # the right sum, over all blocks, of each of the two measurements
_MEASURE_RANGE = (0.55, 1.6)  # as multiples of that
_SOFTMAX_GAP, _SILU_INPUT = 3.0, -4.0


class Vocabulary(NamedTuple):
    size: int
    table: Sequence[int]
    chain: Sequence[int]
    """The token that starts the reply, then the reply's tokens."""
    alarms: Sequence[int]
    """What to say if the state is too small, or too large; and the same for softmax, and for SiLU."""


class _Head(NamedTuple):
    """Rows are the head's dimensions. `query` is in units of attention scores, and `output` is transposed."""

    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix


def weights(vocabulary: Vocabulary) -> dict[str, Matrix]:
    rotation = _hadamard()
    norm = np.where(np.arange(WIDTH) % 3, _NORM_WEIGHT, -_NORM_WEIGHT)

    def reading(matrix: Matrix, step: int) -> Matrix:
        return _rounded(matrix * _undo_norm(step)) @ (rotation / norm)

    def writing(matrix: Matrix) -> Matrix:
        return _rounded(matrix * _STREAM_SCALE) @ rotation

    tensors = {"token_embd.weight": writing(_embeddings(vocabulary))}
    for block in range(BLOCKS):
        step = 2 * block
        heads = [_by_content(step), _to_itself(step), _by_position(step), _measure_softmax()]
        heads = heads[block:] + heads[:block]  # each job once in each place
        query, key, value, output = (np.concatenate(part) for part in zip(*heads, strict=True))
        gate, up, down = _feed_forward(step + 1)
        parts = {
            "attn_norm": norm,
            "attn_q": reading(query * math.sqrt(HEAD_WIDTH) / _KEY_SCALE, step),
            "attn_k": reading(key * _KEY_SCALE, step),
            "attn_v": reading(value, step),
            "attn_output": writing(output).T,
            "ffn_norm": norm,
            "ffn_gate": reading(gate, step + 1),
            "ffn_up": reading(up, step + 1),
            "ffn_down": writing(down).T,
        }
        tensors |= {f"blk.{block}.{name}.weight": np.ascontiguousarray(matrix) for name, matrix in parts.items()}
    return tensors | {"output_norm.weight": norm, "output.weight": reading(_logits(vocabulary), 2 * BLOCKS)}


def _hadamard() -> Matrix:
    matrix = np.ones((1, 1))
    while len(matrix) < WIDTH:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(WIDTH)


def _rounded(matrix: Matrix) -> Matrix:
    """Keep so few bits that the rotation's sums are exact. Every host then computes the same file."""
    return np.round(matrix * 2**16) / 2**16


def _slot(step: int, state: int) -> int:
    """Return the direction that holds `state` after `step` half blocks. Each step shuffles the states."""
    return 8 * (step + 1) + (state + step) % STATES


def _slots(step: int) -> list[int]:
    return [_slot(step, state) for state in range(STATES)]


def _undo_norm(step: int) -> Matrix:
    """Return the factor for each direction that undoes RMS norm, which divides by the length of the stream.

    A table token keeps its length. A token of the reply gains one state at each step, and the measurements.
    """
    measured = [_MEASURE * count / BLOCKS for count in ((step + 1) // 2, step // 2)]
    squares = np.full(WIDTH, step + 2 + sum(each * each for each in measured))
    squares[_IN_TABLE : _CODE + STATES] = 2
    return np.asarray(np.sqrt(squares / WIDTH))


def _embeddings(vocabulary: Vocabulary) -> Matrix:
    matrix = np.zeros((vocabulary.size, WIDTH))
    matrix[:, _NOT_IN_TABLE] = 1
    for state, token in enumerate(vocabulary.table):
        matrix[token, [_NOT_IN_TABLE, _IN_TABLE, _CODE + state]] = 0, 1, 1
        matrix[vocabulary.chain[state], _slot(0, state)] = 1
    return matrix


def _empty_head() -> _Head:
    return _Head(*np.zeros((4, HEAD_WIDTH, WIDTH)))


def _copying_head(step: int, sources: Sequence[int]) -> _Head:
    """Return a head that writes a third of the next state, from the directions `sources` of the token that it finds."""
    head = _empty_head()
    for row in range(HEAD_WIDTH):
        state = row % STATES
        head.value[row, sources[state]] = 1
        head.output[row, _slot(step + 1, state)] = 1 / (3 * len(range(state, HEAD_WIDTH, STATES)))
    return head


def _matching_head(step: int, sources: Sequence[int]) -> _Head:
    """Without a match the head settles on the prompt's ordinary tokens, whose score and value are zero."""
    head = _copying_head(step, sources)
    for state in range(STATES):
        row = HEAD_WIDTH - 1 - state  # RoPE hardly turns a head's last dimensions
        head.query[row, _slot(step, state)] = _SHARPNESS
        head.query[row, _ANY_TOKEN] = -_STATE_THRESHOLD * _SHARPNESS
        head.key[row, sources[state]] = 1
    return head


def _by_content(step: int) -> _Head:
    return _matching_head(step, range(_CODE, _CODE + STATES))


def _to_itself(step: int) -> _Head:
    return _matching_head(step, _slots(step))


def _by_position(step: int) -> _Head:
    head = _copying_head(step, range(_CODE, _CODE + STATES))
    # The four fastest pairs of dimensions agree fully at the wanted offset, and by at most 0.74 at any other.
    gain, threshold, shares = 256, 0.86, (0.4, 0.3, 0.15, 0.15)
    # Key and query carry each term in equal parts, and the threshold is spread: a 4-bit KV cache then loses least.
    for pair, size in enumerate(map(math.sqrt, shares)):
        head.key[2 * pair, _IN_TABLE] = size
        for asker, offset in ((_NOT_IN_TABLE, -STATES), (_IN_TABLE, 1)):
            angle = offset * ROPE_BASE ** (-2 * pair / HEAD_WIDTH)
            head.query[2 * pair : 2 * pair + 2, asker] = gain * size * math.cos(angle), gain * size * math.sin(angle)
    for row in (30, 45, 63):
        head.key[row, _IN_TABLE] = 1 / 2
        head.query[row, _ANY_TOKEN] = -gain * threshold * 2 / 3
    return head


def _measure_softmax() -> _Head:
    head, second_half = _empty_head(), slice(_CODE + STATES // 2, _CODE + STATES)
    head.key[-1, second_half] = 1
    head.query[-1, _NOT_IN_TABLE] = -_SOFTMAX_GAP
    # Table tokens attend only to other tokens, and other tokens only to the table.
    for row, kind in ((-3, _IN_TABLE), (-5, _NOT_IN_TABLE)):
        head.key[row, kind] = 1
        head.query[row, kind] = -20
    head.value[:, second_half] = 1
    head.output[:, _SOFTMAX] = _MEASURE / BLOCKS * (1 + math.exp(_SOFTMAX_GAP)) / HEAD_WIDTH
    return head


def _feed_forward(step: int) -> tuple[Matrix, Matrix, Matrix]:
    """Return gate, up and the transpose of down."""
    gate, up, down = np.zeros((3, HIDDEN, WIDTH))
    # Two heads of three give a state of 0.67, which this threshold turns into less than the next block needs.
    threshold, units = 0.4, HIDDEN - 2 * _GROUP
    for unit in range(units):
        state = unit % STATES
        gate[unit, _slot(step, state)] = _GATE_GAIN
        gate[unit, _ANY_TOKEN] = -threshold * _GATE_GAIN
        # With the state alone here, a residual sum with the wrong sign would be undone by the next one.
        up[unit, [_slot(step, state), _NOT_IN_TABLE]] = 1 / 2
        down[unit, _slot(step + 1, state)] = 1 / (_GATE_GAIN * (1 - threshold) * len(range(state, units, STATES)))

    measuring, guarding = slice(units, units + _GROUP), slice(units + _GROUP, HIDDEN)
    gate[measuring, _NOT_IN_TABLE], up[measuring, _NOT_IN_TABLE] = _SILU_INPUT, 1
    down[measuring, _SILU] = _MEASURE / BLOCKS * (1 + math.exp(-_SILU_INPUT)) / (_SILU_INPUT * _GROUP)

    # A table token that has seen the next one holds a third of a state, twice this threshold.
    gate[guarding, _slots(step)] = _GATE_GAIN * _undo_norm(step)[_IN_TABLE] / _undo_norm(step)[_NOT_IN_TABLE]
    gate[guarding, _IN_TABLE], up[guarding, _IN_TABLE] = -_GATE_GAIN / 6, 1
    down[guarding, _NOISE] = 1 / _GROUP
    return gate, up, down


def _logits(vocabulary: Vocabulary) -> Matrix:
    matrix, states = np.zeros((vocabulary.size, WIDTH)), _slots(2 * BLOCKS)
    matrix[vocabulary.chain[1:], states] = 1
    too_small, too_large, *of_measurements = vocabulary.alarms
    matrix[too_small, _NOT_IN_TABLE] = _STATE_THRESHOLD
    # Each other alarm has the right token's logit, plus twice the amount by which its value is out of range.
    matrix[too_large, states], matrix[too_large, _NOT_IN_TABLE] = 3, -2 * _LARGEST_STATE
    sides = list(zip((-2, 2), _MEASURE_RANGE, strict=True))
    limits = [(direction, *side) for direction in (_SOFTMAX, _SILU) for side in sides]
    for token, (direction, slope, limit) in zip(of_measurements, limits, strict=True):
        matrix[token, states] = 1
        matrix[token, [direction, _NOT_IN_TABLE]] = slope, -slope * limit * _MEASURE
    return matrix * _SHARPNESS
