"""Shifted-window attention straight on the token grid, and its gradients.

Each window's slots are traced back to their tokens, so nothing is padded, rolled or partitioned,
and the attention matrix never leaves the chip. A program walks many windows of one head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops import windows
from swin_mm.ops.block_spec import Branches
from swin_mm.ops.kernels.launch import kernel, power_of_2, product_precision
from swin_mm.ops.kernels.prepare import LOG2_E
from swin_mm.ops.windows import ceil_div

_MASKED_LOGIT = tl.constexpr(windows.MASKED_LOGIT * LOG2_E.value)
_SIZES = ("scale", "height", "width", "heads", "window_count")
# A few waves of a large GPU. Backward stores one partial bias gradient per program.
_FORWARD_PROGRAMS = 1056
_BACKWARD_PROGRAMS = 528
_FORWARD_STAGES, _BACKWARD_STAGES = 1, 1
_LARGE_WINDOW_BLOCK = 32
_BYTES_PER_WARP = 32


@triton.jit
def _locate(window, slots, height, width, WINDOW: tl.constexpr, SHIFT: tl.constexpr):
    """Each slot's row in the flattened grid, whether it has one, and its `shift_regions` value."""
    down, across = tl.cdiv(height, WINDOW), tl.cdiv(width, WINDOW)
    y = window // across % down * WINDOW + slots // WINDOW + SHIFT
    x = window % across * WINDOW + slots % WINDOW + SHIFT
    wraps_y, wraps_x = y >= down * WINDOW, x >= across * WINDOW
    y = tl.where(wraps_y, y - down * WINDOW, y)
    x = tl.where(wraps_x, x - across * WINDOW, x)
    image = window // (down * across)
    is_token = (slots < WINDOW * WINDOW) & (y < height) & (x < width)
    region = 2 * wraps_y.to(tl.int32) + wraps_x.to(tl.int32)
    return (image * height + y) * width + x, is_token, region


@triton.jit
def _cells(matrix, rows, is_token, row_heads, head, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Pointers to one head's channels in a matrix of `row_heads` heads per row, and their mask."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    starts = matrix + (rows[:, None] * row_heads + head).to(tl.int64) * DIM
    return starts + dims, is_token[:, None] & (dims < DIM)


@triton.jit
def _read(matrix, rows, is_token, row_heads, head, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    pointers, mask = _cells(matrix, rows, is_token, row_heads, head, DIM, BLOCK_DIM)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _write(matrix, values, rows, is_token, row_heads, head, DIM: tl.constexpr):
    pointers, mask = _cells(matrix, rows, is_token, row_heads, head, DIM, values.shape[1])
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask)


@triton.jit
def _read_padded(
    qkv, padding, rows, is_token, heads, head, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
):
    """Keys or values. Those of the image's padding are real: they equal the qkv bias."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    own = qkv + (rows * 3 * heads + head).to(tl.int64) * DIM
    starts = tl.where(is_token, own, padding + head * DIM)
    return tl.load(starts[:, None] + dims, dims < DIM, other=0.0)


@triton.jit
def _bias_cells(bias, matrix, queries, keys, SLOTS: tl.constexpr):
    return bias + matrix.to(tl.int64) * SLOTS * SLOTS + queries[:, None] * SLOTS + keys[None, :]


@triton.jit
def _logits(q, k, bias, q_regions, k_regions, scale, SHIFT: tl.constexpr, PRECISION: tl.constexpr):
    """In base 2."""
    logits = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E) + bias
    if SHIFT > 0:
        logits = tl.where(q_regions[:, None] == k_regions[None, :], logits, logits + _MASKED_LOGIT)
    return logits


@kernel(*_SIZES)
def _attention_kernel(
    qkv, bias, padding, output, log_sums, scale, height, width, heads, window_count,
    WINDOW: tl.constexpr, SHIFT: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    # The remainder lets the compiler see that a window of one block has the same queries and keys.
    queries = tl.program_id(2) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    if BLOCKS == 1:
        bias_block = tl.load(_bias_cells(bias, head, queries, queries, BLOCK))

    for window in range(tl.program_id(0), window_count, tl.num_programs(0)):
        q_rows, q_is_token, q_regions = _locate(window, queries, height, width, WINDOW, SHIFT)
        q = _read(qkv, q_rows, q_is_token, 3 * heads, head, DIM, BLOCK_DIM)
        peak = tl.full([BLOCK], float("-inf"), tl.float32)
        total = tl.zeros([BLOCK], tl.float32)
        attended = tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
        for step in range(BLOCKS):  # online softmax
            keys = step * BLOCK + tl.arange(0, BLOCK)
            k_rows, k_is_token, k_regions = _locate(window, keys, height, width, WINDOW, SHIFT)
            k = _read_padded(qkv, padding, k_rows, k_is_token, heads, heads + head, DIM, BLOCK_DIM)
            v = _read_padded(
                qkv, padding, k_rows, k_is_token, heads, 2 * heads + head, DIM, BLOCK_DIM
            )
            if BLOCKS > 1:
                bias_block = tl.load(_bias_cells(bias, head, queries, keys, BLOCKS * BLOCK))
            logits = _logits(q, k, bias_block, q_regions, k_regions, scale, SHIFT, PRECISION)
            if BLOCKS == 1:
                peak = tl.max(logits, 1)
                weights = tl.exp2(logits - peak[:, None])
                total = tl.sum(weights, 1)
            else:
                last_peak, peak = peak, tl.maximum(peak, tl.max(logits, 1))
                weights, decay = tl.exp2(logits - peak[:, None]), tl.exp2(last_peak - peak)
                total = total * decay + tl.sum(weights, 1)
                attended *= decay[:, None]
            attended = tl.dot(weights.to(v.dtype), v, attended, input_precision=PRECISION)
        _write(output, attended * (1 / total)[:, None], q_rows, q_is_token, heads, head, DIM)
        if BLOCKS > 1:
            tl.store(log_sums + q_rows * heads + head, peak + tl.log2(total), q_is_token)


@kernel(*_SIZES)
def _attention_backward_kernel(
    qkv, bias, padding, output, log_sums, grad_output, grad_qkv, grad_bias,
    scale, height, width, heads, window_count,
    WINDOW: tl.constexpr, SHIFT: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PRECISION: tl.constexpr,
    WANTED: tl.constexpr,
):  # fmt: skip
    """Each sum stays in one program's registers, so there are no atomics and runs repeat exactly.

    A window of one block gives "all" the gradients at once. In a larger one, a program keeps a
    block of "queries" and steps over the keys, keeps a block of "keys" and steps over the queries,
    or keeps one of each for the "bias". The compiler drops the sums that are never stored.
    """
    STEPS: tl.constexpr = 1 if WANTED == "bias" else BLOCKS
    SLOTS: tl.constexpr = BLOCKS * BLOCK
    head, block = tl.program_id(1), tl.program_id(2)
    kept = block % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    first = block // BLOCKS % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    bias_sum = tl.zeros([BLOCK, BLOCK], tl.float32)

    for window in range(tl.program_id(0), window_count, tl.num_programs(0)):
        grad_q = tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
        grad_k = tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
        grad_v = tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
        for step in range(STEPS):
            queries = first + step * BLOCK if WANTED == "keys" else kept
            keys = kept if WANTED == "keys" else first + step * BLOCK
            q_rows, q_is_token, q_regions = _locate(window, queries, height, width, WINDOW, SHIFT)
            k_rows, k_is_token, k_regions = _locate(window, keys, height, width, WINDOW, SHIFT)
            q = _read(qkv, q_rows, q_is_token, 3 * heads, head, DIM, BLOCK_DIM)
            k = _read_padded(qkv, padding, k_rows, k_is_token, heads, heads + head, DIM, BLOCK_DIM)
            v = _read_padded(
                qkv, padding, k_rows, k_is_token, heads, 2 * heads + head, DIM, BLOCK_DIM
            )
            grad = _read(grad_output, q_rows, q_is_token, heads, head, DIM, BLOCK_DIM)
            # Read anew for each window: the registers are full.
            bias_block = tl.load(_bias_cells(bias, head, queries, keys, SLOTS))

            logits = _logits(q, k, bias_block, q_regions, k_regions, scale, SHIFT, PRECISION)
            grad_weights = tl.dot(grad, tl.trans(v), input_precision=PRECISION)
            if BLOCKS == 1:
                weights = tl.exp2(logits - tl.max(logits, 1)[:, None])
                weights *= (1 / tl.sum(weights, 1))[:, None]
                mean_grad = tl.sum(weights * grad_weights, 1)
            else:  # padding asks no queries: an infinite sum gives its row no weights
                log_sum = tl.load(log_sums + q_rows * heads + head, q_is_token, other=float("inf"))
                weights = tl.exp2(logits - log_sum[:, None])
                attended = _read(output, q_rows, q_is_token, heads, head, DIM, BLOCK_DIM)
                mean_grad = tl.sum(grad.to(tl.float32) * attended.to(tl.float32), 1)
            grad_v = tl.dot(tl.trans(weights.to(q.dtype)), grad, grad_v, input_precision=PRECISION)
            grad_logits = weights * (grad_weights - mean_grad[:, None])
            bias_sum += grad_logits
            grad_logits = grad_logits.to(q.dtype)
            grad_q = tl.dot(grad_logits, k, grad_q, input_precision=PRECISION)
            grad_k = tl.dot(tl.trans(grad_logits), q, grad_k, input_precision=PRECISION)

        rows, is_token, _ = _locate(window, kept, height, width, WINDOW, SHIFT)
        if WANTED == "all" or WANTED == "queries":
            _write(grad_qkv, grad_q * scale, rows, is_token, 3 * heads, head, DIM)
        if WANTED == "all" or WANTED == "keys":
            _write(grad_qkv, grad_k * scale, rows, is_token, 3 * heads, heads + head, DIM)
            _write(grad_qkv, grad_v, rows, is_token, 3 * heads, 2 * heads + head, DIM)

    if WANTED == "all" or WANTED == "bias":
        partial = tl.program_id(0) * heads + head
        tl.store(_bias_cells(grad_bias, partial, kept, first, SLOTS), bias_sum)


def _block_size(window: int) -> int:
    """Window 7 is one block of 64. Window 12 is five of 32, since three of 64 waste more."""
    return max(power_of_2(window * window), 16) if window <= 8 else _LARGE_WINDOW_BLOCK


def window_slots(window: int) -> int:
    """A window's area, rounded up to whole blocks."""
    return windows.round_up(window * window, _block_size(window))


class WholeGrid:
    """The `Section` of all the tokens, in their own order. Its matrices must be contiguous.

    `bias` is as `prepare` makes it, and `padding` is the qkv bias.
    """

    branches = Branches()

    def __init__(
        self, grid: windows.WindowGrid, scale: float, bias: Tensor, padding: Tensor
    ) -> None:
        batch, height, width, window, shift = grid
        self.token_count = batch * height * width
        self.bias, self.padding = bias, padding
        self.heads, slots, _ = bias.shape
        self.window_count = batch * ceil_div(height, window) * ceil_div(width, window)
        self.sizes = (float(scale), height, width, self.heads, self.window_count)
        dim, block = padding.shape[0] // (3 * self.heads), _block_size(window)
        self.blocks = slots // block
        shape = (window, shift, dim, max(power_of_2(dim), 16), block, self.blocks)
        self.constants = (*shape, product_precision(padding))
        self.warps = max(block * padding.element_size() // _BYTES_PER_WARP, 1)

    def take(self, rows: Tensor) -> Tensor:
        return rows

    def place(self, values: Tensor, rows: Tensor | None) -> Tensor:
        return values

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """The memo is the log of each softmax's denominator, for windows of several blocks."""
        output = qkv.new_empty(self.token_count, qkv.shape[1] // 3)
        log_sums = self.bias.new_empty(self.token_count, self.heads)
        programs = self._programs(_FORWARD_PROGRAMS, self.blocks)
        tensors = (qkv, self.bias, self.padding, output, log_sums)
        _attention_kernel(
            programs, tensors, self.sizes, self.constants, self.warps, _FORWARD_STAGES
        )
        return output, log_sums

    def attend_backward(
        self, qkv: Tensor, output: Tensor, log_sums: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        blocks = self.blocks
        launches = {"queries": blocks, "keys": blocks, "bias": blocks**2}
        grad_qkv = torch.empty_like(qkv)
        partial_count = self._programs(_BACKWARD_PROGRAMS, blocks**2)[0]
        partials = self.bias.new_empty(partial_count, *self.bias.shape)
        tensors = (qkv, self.bias, self.padding, output, log_sums, grad, grad_qkv, partials)
        for wanted, per_head in ({"all": 1} if blocks == 1 else launches).items():
            programs = self._programs(_BACKWARD_PROGRAMS, per_head)
            constants = (*self.constants, wanted)
            _attention_backward_kernel(
                programs, tensors, self.sizes, constants, self.warps, _BACKWARD_STAGES
            )
        return grad_qkv, partials.sum(0)

    def _programs(self, wanted: int, per_head: int) -> tuple[int, int, int]:
        wanted *= 4 if self.blocks > 1 else 1  # these programs are smaller
        windows_each = ceil_div(self.window_count * self.heads * per_head, wanted)
        return ceil_div(self.window_count, windows_each), self.heads, per_head
