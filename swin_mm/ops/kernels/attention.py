"""Shifted-window attention straight on the token grid, and its gradients.

Each window's slots are traced back to their tokens, so nothing is padded, rolled or partitioned,
and the attention matrix never leaves the chip. A program walks many windows of one head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops import windows

_MASKED_LOGIT = tl.constexpr(windows.MASKED_LOGIT)
_SIZES = ["height", "width", "heads", "window_count"]
# A few waves of a large GPU. Backward stores one partial bias gradient per program.
_FORWARD_PROGRAMS = 2048
_BACKWARD_PROGRAMS = 512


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
    return matrix + (rows[:, None] * row_heads + head).to(tl.int64) * DIM + dims, is_token[
        :, None
    ] & (dims < DIM)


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
    dims = tl.arange(0, BLOCK_DIM)
    fill = tl.load(padding + head * DIM + dims, dims < DIM, other=0.0)
    values = _read(qkv, rows, is_token, 3 * heads, head, DIM, BLOCK_DIM)
    return tl.where(is_token[:, None], values, fill[None, :])


@triton.jit
def _bias_cells(bias, matrix, queries, keys, AREA: tl.constexpr):
    pointers = bias + matrix.to(tl.int64) * AREA * AREA + queries[:, None] * AREA + keys[None, :]
    return pointers, (queries[:, None] < AREA) & (keys[None, :] < AREA)


@triton.jit
def _read_bias(bias, head, queries, keys, AREA: tl.constexpr):
    """Keys past the window's end only fill the block up, and get no weight."""
    pointers, mask = _bias_cells(bias, head, queries, keys, AREA)
    values = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return tl.where(keys[None, :] < AREA, values, float("-inf"))


@triton.jit
def _logits(q, k, bias, q_regions, k_regions, scale, SHIFT: tl.constexpr, PRECISION: tl.constexpr):
    logits = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale + bias
    if SHIFT > 0:
        logits += tl.where(q_regions[:, None] == k_regions[None, :], 0.0, _MASKED_LOGIT)
    return logits


@triton.jit(do_not_specialize=_SIZES)
def _forward_kernel(
    qkv, bias, padding, output, log_sums, scale, height, width, heads, window_count,
    WINDOW: tl.constexpr, SHIFT: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    # The remainder lets the compiler see that a window of one block has the same queries and keys.
    queries = tl.program_id(2) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    if BLOCKS == 1:
        bias_block = _read_bias(bias, head, queries, queries, WINDOW * WINDOW)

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
                bias_block = _read_bias(bias, head, queries, keys, WINDOW * WINDOW)
            logits = _logits(q, k, bias_block, q_regions, k_regions, scale, SHIFT, PRECISION)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            attended = tl.dot(
                weights.to(v.dtype), v, attended * decay[:, None], input_precision=PRECISION
            )
            peak = new_peak
        _write(output, attended / total[:, None], q_rows, q_is_token, heads, head, DIM)
        tl.store(log_sums + q_rows * heads + head, peak + tl.log(total), q_is_token)


@triton.jit(do_not_specialize=_SIZES)
def _backward_kernel(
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
    AREA: tl.constexpr = WINDOW * WINDOW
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
            attended = _read(output, q_rows, q_is_token, heads, head, DIM, BLOCK_DIM)
            grad = _read(grad_output, q_rows, q_is_token, heads, head, DIM, BLOCK_DIM)
            # Padding asks no queries: an infinite sum gives its row no weights.
            log_sum = tl.load(log_sums + q_rows * heads + head, q_is_token, other=float("inf"))
            # Read anew for each window: the registers are full.
            bias_block = _read_bias(bias, head, queries, keys, AREA)

            logits = _logits(q, k, bias_block, q_regions, k_regions, scale, SHIFT, PRECISION)
            weights = tl.exp(logits - log_sum[:, None])
            grad_v = tl.dot(tl.trans(weights.to(q.dtype)), grad, grad_v, input_precision=PRECISION)
            mean_grad = tl.sum(grad.to(tl.float32) * attended.to(tl.float32), 1)
            grad_weights = tl.dot(grad, tl.trans(v), input_precision=PRECISION)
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
        pointers, mask = _bias_cells(grad_bias, tl.program_id(0) * heads + head, kept, first, AREA)
        tl.store(pointers, bias_sum, mask)


class WholeGrid(NamedTuple):
    """The `Section` of all the tokens, in their own order. Its matrices must be contiguous."""

    grid: windows.WindowGrid
    scale: float
    position_bias: Tensor  # [heads, query, key]
    qkv_bias: Tensor

    @property
    def token_count(self) -> int:
        return self.grid.batch * self.grid.height * self.grid.width

    def take(self, rows: Tensor) -> Tensor:
        return rows

    def place(self, values: Tensor, rows: Tensor) -> Tensor:
        return values

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """The memo is the log of each softmax's denominator."""
        heads, options = len(self.position_bias), self._options(qkv)
        output = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        log_sums = qkv.new_empty(len(qkv), heads, dtype=torch.float32)
        programs = self._programs(_FORWARD_PROGRAMS, options["BLOCKS"])
        _forward_kernel[programs](
            qkv, self.position_bias, self.qkv_bias, output, log_sums, **options
        )
        return output, log_sums

    def attend_backward(
        self, qkv: Tensor, output: Tensor, log_sums: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        options = self._options(qkv)
        blocks = options["BLOCKS"]
        launches = {"queries": blocks, "keys": blocks, "bias": blocks**2}
        grad_qkv = torch.empty_like(qkv)
        partial_count = self._programs(_BACKWARD_PROGRAMS, blocks**2)[0]
        partials = log_sums.new_empty(partial_count, *self.position_bias.shape)
        tensors = (qkv, self.position_bias, self.qkv_bias, output, log_sums, grad, grad_qkv)
        for wanted, per_head in ({"all": 1} if blocks == 1 else launches).items():
            programs = self._programs(_BACKWARD_PROGRAMS, per_head)
            _backward_kernel[programs](*tensors, partials, WANTED=wanted, **options)
        return grad_qkv, partials.sum(0)

    def _window_count(self) -> int:
        batch, height, width, window, _ = self.grid
        return batch * -(-height // window) * -(-width // window)

    def _programs(self, wanted: int, per_head: int) -> tuple[int, int, int]:
        heads = len(self.position_bias)
        windows_each = -(-self._window_count() * heads * per_head // wanted)
        return -(-self._window_count() // windows_each), heads, per_head

    def _options(self, qkv: Tensor) -> dict[str, Any]:
        heads, area, _ = self.position_bias.shape
        dim = qkv.shape[1] // (3 * heads)
        # Window 7 is one block of 64. Window 12 is five of 32, since three of 64 waste more.
        block = max(1 << (area - 1).bit_length(), 16) if area <= 64 else 32
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return {
            "scale": self.scale,
            "height": self.grid.height,
            "width": self.grid.width,
            "heads": heads,
            "window_count": self._window_count(),
            "WINDOW": self.grid.window,
            "SHIFT": self.grid.shift,
            "DIM": dim,
            "BLOCK_DIM": max(1 << (dim - 1).bit_length(), 16),
            "BLOCK": block,
            "BLOCKS": -(-area // block),
            # Three TF32 products make up one of float32's accuracy.
            "PRECISION": "tf32" if allows_tf32 else "tf32x3",
            "num_warps": max(block * qkv.element_size() // 32, 1),
            "num_stages": 1,
            "enable_fp_fusion": True,
        }
