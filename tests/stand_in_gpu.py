"""A strict stand-in for a GPU, with real numbers: a torch device whose memory is the CPU's, behind CUDA's rules.

- Mixing devices raises, but for a CPU scalar, and so does `.numpy()`.
- Every upload, download and wait is counted in `counts`.
- An upload that does not wait raises at the next wait if its source was changed meanwhile.
- Capturing a graph computes nothing, bakes in CPU scalars, and refuses waits and uploads. A replay works on the
  addresses of the capture, and raises if one has been freed.

It draws what the CPU would under capture, from the CPU's generator, so whole runs can be compared.
`install` changes torch for good: call it in a process of its own.
"""

import ctypes
import sys
import types
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
import torch.utils._device
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import linear

from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.capture import draws
from a2c_runtime.capture.effects import unrecorded
from a2c_runtime.capture.python_state import origins

NAME, DLPACK_EXTENSION_DEVICE = "standin", 12
CPU = torch.device("cpu")
aten, Key = torch.ops.aten, torch._C.DispatchKey
counts = Counter()
state = types.SimpleNamespace(device=0, graph=None, pending=[], waits="default")
_libraries = []
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# These only describe memory, in the same way on every device.
VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to".split()
WAITS = "_local_scalar_dense equal nonzero masked_select bincount _unique2 unique_dim".split()


def is_ours(thing):
    return isinstance(thing, Tensor) and thing.device.type == NAME


def on_host(tensor):
    """The same memory, as a tensor of the CPU."""
    with unrecorded():
        memory = tensor.untyped_storage().memory
        return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.memory, storage.graph = memory, state.graph and id(state.graph)
    return _set(tensor, storage, host.storage_offset(), host.shape, host.stride())


def _set(tensor, storage, offset=0, shape=None, strides=None):
    shape = [storage.nbytes() // tensor.itemsize] if shape is None else shape
    strides = strides or torch.empty(shape, device="meta").stride()
    return aten.set_.source_Storage_storage_offset._op_dk(Key.CPU, tensor, storage, offset, shape, strides)


def _on_device(host, device):
    """DLPack makes a tensor on whatever device its header names."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=host.dtype))
    header = (ctypes.c_int32 * 4).from_address(_contents(capsule, b"dltensor"))
    header[2:] = DLPACK_EXTENSION_DEVICE, state.device if device.index is None else device.index
    return _point_at(torch._C._from_dlpack(capsule), host)


def wait():
    if state.graph:
        raise RuntimeError("operation not permitted when stream is capturing")
    if state.waits == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    counts["waits"] += 1
    pending, state.pending = state.pending, []
    for source, content in pending:
        assert source.numpy().tobytes() == content, "memory was changed while it was being uploaded"


def _note_transfer(source, target_device, waits):
    if source.device == target_device:
        return
    counts["uploads" if source.is_cpu else "downloads" if target_device == CPU else "crossings"] += 1
    if waits or state.graph:
        wait()
    elif source.is_cpu:
        state.pending.append((source, source.numpy().tobytes()))
    elif target_device == CPU:
        raise RuntimeError("a download that does not wait may be read before it has arrived")


def _device_of(op, args, kwargs):
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if op.overloadpacket is aten.copy_:
        _note_transfer(args[1], args[0].device, not (args[2:] and args[2]))
        return args[0].device
    if op.overloadpacket in (aten.index, aten._index_put_impl_):  # these upload the CPU's indices and values
        for tensor in tensors[1:]:
            _note_transfer(tensor, args[0].device, waits=True) if tensor.is_cpu else None
        tensors = [tensors[0], *(x for x in tensors[1:] if not x.is_cpu)]
    devices = {x.device for x in tensors if not x.is_cpu or x.ndim}
    if len(devices) > 1 or any(x.is_cpu for x in _changed(op, args, kwargs)):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found {devices}")
    masks = op.overloadpacket is aten.index and any(x.dtype is torch.bool for x in tensors[1:])
    if masks or op.overloadpacket.__name__ in WAITS or op is aten.normal.Tensor_Tensor:
        counts["downloads"] += 1
        wait()
    return devices.pop() if devices else kwargs["device"]


@cache
def _schema(op):
    """Its arguments' names, the names of those that it changes, and the positions of its tensors."""
    arguments = op._schema.arguments
    changed = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
    changed += ["running_mean", "running_var"] * (op.overloadpacket is aten.native_batch_norm)
    return [x.name for x in arguments], changed, [n for n, x in enumerate(arguments) if str(x.type) == "Tensor"]


def _changed(op, args, kwargs):
    names, changed, _ = _schema(op)
    given = dict(zip(names, args, strict=False)) | kwargs
    return leaves([given.get(name) for name in changed])


def _listed(result):
    return result if isinstance(result, tuple | list) else [result]


def _compute(op, args, kwargs):
    with torch.no_grad():
        if torch.Tag.nondeterministic_seeded in op.tags:
            return draws._Operations.__torch_dispatch__(None, op, (), args, kwargs)
        has_number = any(isinstance(args[n], int | float) for n in _schema(op)[2] if n < len(args))
        return (op.overloadpacket if has_number else op)(*args, **kwargs)  # torch had wrapped it in a tensor


def _kernel(op, *args, **kwargs):
    with unrecorded(), torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        device, hosts = _device_of(op, args, kwargs), {}

        def host(thing):
            if is_ours(thing):
                return hosts.setdefault(id(thing), (thing, on_host(thing)))[1]
            if isinstance(thing, Tensor) and state.graph:
                return thing.clone()  # a kernel takes a CPU scalar by value
            return CPU if isinstance(thing, torch.device) else thing

        host_args, host_kwargs = map_leaves(host, (args, kwargs))
        if state.graph:
            state.graph.before(_changed(op, host_args, host_kwargs), [tensor for tensor, _ in hosts.values()])
        result = _compute(op, host_args, host_kwargs)
        for tensor, alias in hosts.values():
            if alias.shape != tensor.shape or alias.data_ptr() != tensor.data_ptr():  # an `out` was resized
                _point_at(tensor, alias)
        originals = {id(alias): tensor for tensor, alias in hosts.values()}
        if state.graph and not op.overloadpacket.__name__.startswith(("empty", "resize")):
            state.graph.add(partial(_compute, op, host_args, host_kwargs), result, originals)

        def back(thing):
            if not isinstance(thing, Tensor) or device == CPU:
                return thing
            return originals[id(thing)] if id(thing) in originals else _on_device(thing, device)

        return map_leaves(back, tuple(result) if isinstance(result, tuple) else result)


def launch(function, tensors):
    """A kernel that is not torch's, and may change `tensors`."""
    if state.graph:
        state.graph.before([on_host(tensor) for tensor in tensors], tensors)
        state.graph.add(function, None, {})
    function()


class CUDAGraph:
    def __init__(self):
        self.kernels, self.outside, self.overwritten, self.made, self.is_spoiled = [], [], [], [], False

    def before(self, changed, used):
        self.overwritten += [(tensor, tensor.clone()) for tensor in changed]
        storages = [tensor.untyped_storage() for tensor in used]
        self.outside += [StorageWeakRef(storage) for storage in storages if storage.graph != id(self)]
        if any(tensor.device.index != self.stream.device.index for tensor in used):
            raise AssertionError("a kernel ran on another GPU than the one whose stream is being captured")

    def add(self, kernel, result, given):
        outputs = [x if isinstance(x, Tensor) and id(x) not in given else None for x in _listed(result)]
        self.kernels.append((kernel, outputs))
        self.made += [output for output in outputs if output is not None]

    def replay(self):
        counts["replays"] += 1
        assert not any(storage.expired() for storage in self.outside), "a graph reads memory that has been freed"
        with unrecorded():
            for kernel, outputs in self.kernels:
                result = kernel()
                for output, new in zip(outputs, _listed(result), strict=True):
                    if output is not None:
                        output.copy_(new)

    def __del__(self):
        if state.graph:
            state.graph.is_spoiled = True


@contextmanager
def graph(captured, stream):
    wait()
    captured.stream, state.graph, generator = stream, captured, torch.get_rng_state()
    try:
        yield
    except RuntimeError:
        counts["failed captures"] += 1
        raise
    finally:
        state.graph = None
        torch.set_rng_state(generator)
        for tensor, content in reversed(captured.overwritten):
            tensor.resize_as_(content).copy_(content) if content.numel() else None
        for tensor in captured.made:
            tensor.untyped_storage().fill_(0x7F if tensor.dtype is not torch.bool else 1)
        captured.overwritten = []
    if captured.is_spoiled:
        raise RuntimeError("operation failed due to a previous error during capture")


class Stream:
    cuda_stream = 0

    def __init__(self, device):
        self.device = device

    def wait_stream(self, other):
        pass


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.PrivateUse1


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self):
        return True

    def has_primary_context(self, index):
        return True

    def is_built(self):
        return True


def _module():
    """The part of torch.cuda that a2c-vec uses."""
    module = torch.utils.backend_registration._DummyBackendModule()
    vars(module).update(
        CUDAGraph=CUDAGraph,
        graph=graph,
        Stream=Stream,
        current_stream=Stream,
        stream=nullcontext,
        device_count=lambda: 2,
        current_device=lambda: state.device,
        set_device=lambda device: setattr(state, "device", device.index),
        get_sync_debug_mode=lambda: state.waits,
        set_sync_debug_mode=lambda mode: setattr(state, "waits", mode),
        mem_get_info=lambda device: (2**33, 2**33),
        default_generators=[torch.default_generator] * 2,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda saved, device=None: torch.set_rng_state(saved),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    return module


def _without_pinning(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def _alias(tensor, from_dlpack=torch.from_dlpack):
    if not is_ours(tensor):
        return from_dlpack(tensor)
    with unrecorded():
        alias = _on_device(from_dlpack(on_host(tensor)), tensor.device)
    alias.untyped_storage().base = tensor.untyped_storage()
    return alias


def _through_a_tensor(method):
    """A device that is written in Python has no allocator, which a storage's own copies need."""
    usual = getattr(torch.UntypedStorage, method)

    def copy(storage):
        if storage.device.type != NAME:
            return usual(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return getattr(whole, method)().untyped_storage()

    return copy


def lstm_cell(x, memory, w_ih, w_hh, b_ih=None, b_hh=None):
    given, kept, new, shown = (linear(x, w_ih, b_ih) + linear(memory[0], w_hh, b_hh)).chunk(4, 1)
    inner = kept.sigmoid() * memory[1] + given.sigmoid() * new.tanh()
    return shown.sigmoid() * inner.tanh(), inner


def gru_cell(x, memory, w_ih, w_hh, b_ih=None, b_hh=None):
    inputs, own = linear(x, w_ih, b_ih).chunk(3, 1), linear(memory, w_hh, b_hh).chunk(3, 1)
    new = (inputs[2] + (inputs[0] + own[0]).sigmoid() * own[2]).tanh()
    return new + (inputs[1] + own[1]).sigmoid() * (memory - new)


def _overload(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def install():
    """Capture is told not to follow this file, as it cannot see into a real GPU's kernels either."""
    origins.origin_of_file = lambda path, usual=origins.origin_of_file: "recorder" if path == __file__ else usual(path)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _module(), _Hooks(), _Guard())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    whole = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
    for name in torch._C._dispatch_get_all_op_names():
        if (
            name in whole
            or name.startswith("aten::")
            and has(name, "CPU")
            and not has(name, "CompositeImplicitAutograd")
        ):
            op, short = _overload(name), name.removeprefix("aten::")
            if short in VIEWS or short == "set_.source_Storage_storage_offset":
                library.impl(short, partial(op._op_dk, Key.CPU), "PrivateUse1")
            else:
                library.impl(short, _set if short == "set_.source_Storage" else partial(_kernel, op), "PrivateUse1")
    for cell in lstm_cell, gru_cell:  # a GPU has fused kernels for these
        library.impl(cell.__name__, cell, "AutogradPrivateUse1")
    torch.utils._device._device_constructors()  # which notes the functions as they are now
    torch.empty, torch.zeros = _without_pinning(torch.empty), _without_pinning(torch.zeros)
    torch.from_dlpack = _alias
    torch.UntypedStorage.clone, torch.UntypedStorage.cpu = map(_through_a_tensor, ("clone", "cpu"))
    torch.autograd.set_multithreading_enabled(False)  # torch counts one device of this kind, and has a thread for each


def install_native_envs():
    """Their kernels, in Numba's simulator. NUMBA_ENABLE_CUDASIM must have been set before Numba's import."""
    from numba import cuda

    from a2c_runtime.envs.native import cuda as native

    def launch_kernel(envs, arrays, start=native.CudaEnvs.launch):
        launch(partial(start, envs, native.Arrays(*map(on_host, arrays))), list(arrays))

    sys.modules.setdefault("numba_cuda", types.ModuleType("numba_cuda"))
    cuda.as_cuda_array = lambda tensor, sync: (on_host(tensor) if is_ours(tensor) else tensor).numpy()
    cuda.external_stream, cuda.select_device = int, lambda index: None
    native.THREADS_PER_BLOCK, native.CudaEnvs.launch = 2, launch_kernel
