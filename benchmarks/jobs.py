"""The work that is timed: each job takes a batch of images."""

import functools
from collections.abc import Callable

import torch
from cases import DTYPES, Case
from torch import Tensor, nn

from swin_mm import SwinBackbone
from swin_mm.ops.linear import Linear, weight_gradient
from swin_mm.ops.windows import ceil_div

type Job = Callable[[Tensor], object]

_ROWS_IN_CACHE = 1024


def _forward(model: nn.Module, case: Case, images: Tensor) -> list[Tensor]:
    with (
        torch.set_grad_enabled(case.trains),
        torch.autocast(images.device.type, torch.bfloat16, enabled=case.precision == "bf16"),
    ):
        return model(images)


def model_job(model: nn.Module, case: Case) -> Job:
    def run(images: Tensor) -> None:
        maps = _forward(model, case, images)
        if case.trains:
            torch.autograd.backward(maps, [feature.detach() for feature in maps])
            model.zero_grad()

    return run


def without_onednn(job: Job) -> Job:
    """`job` on torch's default matrix library, which the peers use in fp32."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)(job)


def products_job(model: SwinBackbone, case: Case) -> Job:
    """The linear layers' matrix products alone, on inputs that stay in cache: a floor."""
    dtype = DTYPES[case.precision]
    layers = [
        (index + name.startswith("downsample"), layer.weight.detach().to(dtype))
        for index, stage in enumerate(model.stages)
        for name, layer in stage.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    operand = functools.cache(lambda width: torch.randn(2 * _ROWS_IN_CACHE, width, dtype=dtype))

    def run(images: Tensor) -> None:
        batch, _, height, width = images.shape
        for stage, weight in layers:
            tokens = batch * ceil_div(height, 4 << stage) * ceil_div(width, 4 << stage)
            parts = max(tokens // _ROWS_IN_CACHE, 1)
            x = operand(weight.shape[1])[: tokens // parts]
            linear, total = Linear(weight), None
            for _ in range(parts):
                output = linear(x)
                if case.trains:
                    linear.input_gradient(output)
                    total = weight_gradient(output, x, total)

    return run


def saved_megabytes(model: nn.Module, case: Case, images: Tensor) -> float:
    """What forward keeps for backward, apart from the parameters."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _forward(model, case, images)
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / 1e6
