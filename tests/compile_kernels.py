"""Compile every kernel that a Swin block launches, with no GPU, and print what each uses.

Run as `python tests/compile_kernels.py CAPABILITY DTYPE WINDOW`. Triton cannot both interpret and
compile in one process.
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

from swin_mm.ops.block_pass import BlockPass, BlockSettings, BlockWeights


def launches(dtype, window, grid, channels=96, heads=3):
    """Each distinct (kernel, argument types, constants, options) of a forward and backward pass."""
    found = {}

    def record(kernel, *args, grid, warmup, **kwargs):
        options = {name: kwargs.pop(name) for name in list(kwargs) if name not in kernel.arg_names}
        values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        types, constants = {}, {}
        for parameter in kernel.params:
            value = values[parameter.name]
            is_constant = parameter.is_constexpr or value is None
            types[parameter.name] = "constexpr" if is_constant else mangle_type(value)
            if is_constant:
                constants[parameter.name] = value
            elif isinstance(value, int):
                assert parameter.do_not_specialize, f"{parameter.name} would cause recompiles"
        found[repr((kernel, types, constants, options))] = (kernel, types, constants, options)

    JITFunction.run = record
    with torch.device("meta"):
        x = torch.empty(*grid, channels)
        sizes = [(1, None), (3, 1), None, (1, 1), (1, None), (4, 1), (1, 4)]
        weights = []
        for size in sizes:
            if size is None:
                weights.append(torch.empty(heads, window**2, window**2))
            else:
                shape = [factor * channels for factor in size if factor]
                weights += [torch.empty(shape), torch.empty(shape[0])]
        settings = BlockSettings(window, window // 2, 0.18, 1e-5, dtype, False, None)
        block = BlockPass(x, torch.empty(2, len(x)), BlockWeights(*weights), settings)
        output, *saved = block.forward(save=True)
        block.backward(saved, output)
    return found


def compile_kernel(capability, kernel, types, constants, options):
    aligned = [["tt.divisibility", 16]]
    pointers = {(index,): aligned for index, kind in enumerate(types.values()) if "*" in kind}
    source = triton.compiler.ASTSource(kernel, types, constants, pointers)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(dump, text=True)
    return {
        "kernel": f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}",
        "wanted": constants.get("WANTED"),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
    }


if __name__ == "__main__":
    capability, dtype, window = int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3])
    found = launches(dtype, window, (2, 200, 334))
    assert found.keys() == launches(dtype, window, (1, 1, 17)).keys(), "a new size would recompile"
    for launch in found.values():
        print(json.dumps(compile_kernel(capability, *launch)))
