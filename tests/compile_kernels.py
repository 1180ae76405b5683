"""Compile every kernel that a model launches, with no GPU, and print what each uses.

Run as `python tests/compile_kernels.py CAPABILITY DTYPE WINDOW [PREFIX]`, where PREFIX chooses
kernels by name. Triton cannot both interpret and compile in one process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from swin_mm.ops.block_pass import BlockPass
from swin_mm.ops.block_spec import BlockSettings, BlockWeights
from swin_mm.ops.kernels.nms import group_survivors
from swin_mm.ops.kernels.norm import layer_norm
from swin_mm.ops.kernels.roi_align import pyramid_roi_align

ALIGNED = [["tt.divisibility", 16]]


def run_a_stage(dtype, window, grid, channels=96, heads=3):
    x, gain = torch.empty(*grid, channels, requires_grad=True), torch.empty(channels)
    shapes = [(out * channels, into * channels) for out, into in [(3, 1), (1, 1), (4, 1), (1, 4)]]
    linears = [*map(torch.empty, shapes), *(torch.empty(out) for out, _ in shapes)]
    weights = BlockWeights(*[gain] * 4, torch.empty((2 * window - 1) ** 2, heads), *linears)
    settings = BlockSettings(window, window // 2, 0.18, 1e-5, dtype, True, False, False, None)
    block = BlockPass(x.detach(), torch.empty(2, len(x)), weights, settings)
    output, *saved = block.forward(save=True)
    block.backward(saved, output)
    for layout in ("cells", "map"):
        layer_norm(x, gain, gain, 1e-5, dtype, layout).sum().backward()


def run_the_heads(dtype, grid):
    maps = [torch.empty(grid[0], 256, *grid[1:], dtype=dtype, requires_grad=True)]
    rois, levels = torch.empty(grid[1], 5), torch.empty(grid[1], dtype=torch.int64)
    pyramid_roi_align(maps, rois, levels, (7, 7), [0.25]).sum().backward()
    boxes = torch.empty(grid[0], 2000 + grid[1], 4)
    group_survivors(boxes, boxes[..., 0].bool(), [2000, grid[1]], 0.7, 1000)


def launches(dtype, window, grid):
    """Each distinct (kernel, argument types, constants, hints, options), as Triton tells them."""
    found = {}

    def record(kernel, *args, grid, warmup, **options):
        types, constants, hints = {}, {}, {}
        for parameter, value in zip(kernel.params, args, strict=True):
            is_constant = parameter.is_constexpr or value is None
            types[parameter.name] = "constexpr" if is_constant else mangle_type(value)
            if is_constant:
                constants[parameter.name] = value
            elif not parameter.do_not_specialize and (torch.is_tensor(value) or value % 16 == 0):
                hints[(parameter.num,)] = ALIGNED
        launch = (kernel, types, constants, hints, options)
        found[repr(launch)] = launch

    JITFunction.run = record
    with torch.device("meta"):
        run_a_stage(dtype, window, grid)
        run_the_heads(dtype, grid)
    return found


def compile_kernel(capability, kernel, types, constants, hints, options):
    source = triton.compiler.ASTSource(kernel, types, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(dump, text=True)
    return {
        "kernel": kernel.__name__,
        "variant": constants.get("WANTED") or constants.get("LAYOUT"),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
    }


if __name__ == "__main__":
    capability, dtype, window = int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3])
    found = launches(dtype, window, (2, 208, 336))
    assert found.keys() == launches(dtype, window, (1, 1, 17)).keys(), "a new size would recompile"
    for launch in found.values():
        if launch[0].__name__.startswith("".join(sys.argv[4:])):
            print(json.dumps(compile_kernel(capability, *launch)), flush=True)
