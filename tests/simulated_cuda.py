"""A pretended CUDA device, so that the code for GPUs runs where there is none.

    pytest -p simulated_cuda -k cuda

Its tensors hold CPU tensors. They follow CUDA's autocast, refuse to mix with CPU tensors, and
report where the host would wait. They run no Triton, cuDNN or NCCL, and say nothing about speed.
Importing this changes torch for the whole process. It needs torch's CUDA build for Linux.
"""

import atexit
import ctypes
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}
_OF_ONE_TYPE = {*_PRODUCTS, aten.native_layer_norm, aten.native_group_norm}
_READ_BY_HOST = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}
_ANSWERS = {
    **dict(is_available=True, is_bf16_supported=True, is_current_stream_capturing=False),
    **dict(device_count=1, get_device_capability=(9, 0), get_device_name="Simulated"),
    **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
    **dict.fromkeys(("max_memory_allocated", "memory_allocated"), 0),
    **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "manual_seed", "manual_seed_all")),
    **dict.fromkeys(("empty_cache", "reset_peak_memory_stats")),
}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    sync_debug_mode = "default"

    @staticmethod
    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=CUDA
        )
        self.held = held
        return self

    def __repr__(self):
        return f"CudaTensor({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        return self.cpu().numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _check_devices(op, args, kwargs)
        if cls.sync_debug_mode == "warn" and _makes_host_wait(op, args, kwargs):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        result = _as_on_cuda(op, *tree_map(_on_cpu, (args, kwargs)))
        if op is aten.copy_.default:
            return args[0]
        if kwargs.get("device") == CPU:
            return result
        given = tree_leaves((args, kwargs)) if op._schema.is_mutable else ()
        changed = {id(each.held): each._refitted() for each in given if isinstance(each, cls)}
        return tree_map_only(torch.Tensor, lambda held: changed.get(id(held), cls(held)), result)

    def _refitted(self):
        """After an operator that may have resized the held tensor."""
        layout = self.held.storage_offset(), self.held.shape, self.held.stride()
        if layout != (self.storage_offset(), self.shape, self.stride()):
            as_meta = torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta)
            with torch._C._DisableTorchDispatch(), as_meta:
                self.set_(CudaTensor(self.held).untyped_storage(), *layout)
        return self


def _on_cpu(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return CPU
    return value.held if isinstance(value, CudaTensor) else value


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _check_devices(op, args, kwargs):
    if "mkldnn" in op.name():
        raise RuntimeError(f"{op} has no CUDA kernel")
    if op.overloadpacket in _INDEXING:  # indices may stay on the CPU
        args = (args[0], *args[2:])
    is_mixed = any(tensor.is_cpu and tensor.ndim for tensor in _tensors((args, kwargs)))
    if is_mixed and op is not aten.copy_.default:
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")


def _makes_host_wait(op, args, kwargs):
    if op is aten.copy_.default:
        return args[0].device != args[1].device and not any(args[2:])
    if op is aten._to_copy.default:
        return kwargs.get("device") == CPU and not kwargs.get("non_blocking")
    if op.overloadpacket in _INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in _tensors(args[1]))
    return op.overloadpacket in _READ_BY_HOST


def _as_on_cuda(op, args, kwargs):
    """Where the CPU's kernels take other types than CUDA's."""
    kind, dtypes = op.overloadpacket, {tensor.dtype for tensor in _tensors(args)}
    if kind in _OF_ONE_TYPE and (len(dtypes) > 1 or not min(dtypes).is_floating_point):
        raise RuntimeError(f"{op} has no CUDA kernel for {dtypes}")
    if kind in (aten._softmax, aten._log_softmax) and args[2]:
        return op(args[0].float(), args[1], False)
    if kind in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return op(*args[:3], args[0].dtype).to(args[3])
    if kind in _PRODUCTS and (dtype := dtypes.pop()).itemsize == 2:  # slow on many processors
        wide = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), wide)
    return op(*args, **kwargs)


def _take_over_allocation():
    """Every other way to make a tensor comes down to one of these two."""
    library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default):

        def allocate(*args, op=op, **kwargs):
            return CudaTensor(op(*args, **kwargs | {"device": CPU}))

        with warnings.catch_warnings(action="ignore"):
            library.impl(op, allocate, "CUDA")
    torch._C._set_only_lift_cpu_tensors(True)  # makes that so for torch.tensor too
    return library


def _claim_a_context():
    """Backward asks the driver for one, in C++ that no setting reaches.

    So the hooks' table of virtual methods is swapped for a copy. `hasPrimaryContext` is the fifth
    in AcceleratorHooksInterface.h, counting the destructor twice, and two words precede the first.
    """
    library = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    methods, table_type = ctypes.c_void_p.from_address(get_hooks()), ctypes.c_void_p * 100
    table = table_type.from_buffer_copy(table_type.from_address(methods.value - 16))
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[2 + 4] = ctypes.cast(answer, ctypes.c_void_p)
    atexit.register(setattr, methods, "value", methods.value)
    methods.value = ctypes.addressof(table) + 16
    return table, answer


def _pretend():
    torch._C._ensureCUDADeviceGuardSet()
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(CudaTensor, "sync_debug_mode", mode)
    for name, value in _ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    os.environ["SWIN_MM_TRITON"] = "0"

    from swin_mm.backbone import paths

    # Both would leave a subclass to their slow paths.
    paths.Tensor = CudaTensor
    _foreach_utils._foreach_supported_types.append(CudaTensor)


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton"):
        pytest.skip("the simulated device runs no kernels")


if torch.cuda.is_available():
    raise pytest.UsageError("This machine has a real CUDA device: leave out simulated_cuda")
_in_use = _take_over_allocation(), _claim_a_context()
_pretend()
