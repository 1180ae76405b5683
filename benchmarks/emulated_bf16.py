"""`swin-mm`, with `--amp` rounding as it would on a processor with bf16. For scores, not for times.

    python benchmarks/emulated_bf16.py test RECIPE CHECKPOINT --amp

Such a processor multiplies bf16 numbers, adds the products in fp32 and rounds the sum. So does
this, by widening the operands, at fp32's speed.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swin_mm.cli import main
from swin_mm.engine import precision
from swin_mm.ops import tile_attention

_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
_BELOW_AUTOGRAD = torch.DispatchKey.BackendSelect


def _widened(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    multiply = partial(operator.redispatch, keys.remove(_BELOW_AUTOGRAD), **kwargs)
    if args[0].dtype != torch.bfloat16:
        return multiply(*args)
    results = multiply(*tree_map_only(Tensor, Tensor.float, args))
    return tree_map_only(Tensor, Tensor.bfloat16, results)


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    for name in _PRODUCTS:
        kernel = partial(_widened, getattr(torch.ops.aten, name).default)
        library.impl(name, kernel, _BELOW_AUTOGRAD.name, with_keyset=True)
    precision.feature_dtype = lambda _: torch.bfloat16
    tile_attention.working_dtype = lambda x: x.dtype
    sys.exit(main())
