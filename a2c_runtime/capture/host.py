"""Run a step function on the CPU, beside its envs, while the tensors that it reads live on a GPU.

The function gets its usual objects. Wherever it hands torch a tensor of the GPU, a copy on the CPU takes its place.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from a2c_runtime.base.devices import CPU
from a2c_runtime.base.transfers import moved
from a2c_runtime.base.trees import leaves, map_leaves, with_leaves
from a2c_runtime.capture.effects import current, unrecorded
from a2c_runtime.capture.memories import Layout
from a2c_runtime.capture.take import Write
from a2c_runtime.errors import UserError

_NOT_STATE = vars(nn.Module()).keys() - {"_buffers"}


@dataclass
class _Copy:
    """Of a whole storage, so that views of one another stay so."""

    source: StorageWeakRef
    content: Tensor  # bytes
    as_downloaded: Tensor


@dataclass
class _Use:
    tensor: weakref.ref
    place: tuple[int, Layout]
    version: int
    view: Tensor  # of the copy


class HostCopies(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._copies: dict[int, _Copy] = {}
        self._uses: dict[int, _Use] = {}  # by the tensor's id

    def call(self, function: Callable, *arguments: Any) -> Any:
        with self:
            return function(*arguments)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = map_leaves(self._on_host, (args, kwargs or {}))
        if function is Tensor.cuda:
            return args[0]
        if current.recorder and function == Tensor.data.__set__:  # type: ignore[attr-defined]
            current.recorder.object("it assigns to a tensor's data")
        result = function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if isinstance(result, Tensor) and not result.is_cpu:  # made by something that named the GPU in its own way
                if current.recorder:
                    current.recorder.object("it makes a tensor on the GPU")
                return result.cpu()
        return result

    def download(self) -> bool:
        """Bring the copies up to date. False if a tensor was given other memory, so that recordings are out of date."""
        self._uses = {key: use for key, use in self._uses.items() if use.tensor() is not None}
        is_same = all(_place(use.tensor()) == use.place for use in self._uses.values())  # type: ignore[arg-type]
        if not is_same:
            self._uses = {}
        sources = {}
        for use in self._uses.values():
            tensor: Any = use.tensor()
            sources[use.place[0]], use.version = tensor, tensor._version
        self._copies = {key: self._copies[key] for key in sources}
        contents = moved([_bytes_of(tensor) for tensor in sources.values()], CPU)
        for copy, content in zip(self._copies.values(), contents, strict=True):
            copy.as_downloaded = content
            copy.content.copy_(content)
        return is_same

    def upload_changes(self) -> None:
        changed: dict[int, Tensor] = {}
        for use in self._uses.values():
            if (tensor := use.tensor()) is not None:
                if tensor._version != use.version:
                    raise UserError(
                        "the env changes a GPU tensor that the step function reads: keep that tensor on the CPU"
                    )
                copy = self._copies[use.place[0]]
                if _place(use.view) != (copy.content.untyped_storage()._cdata, use.place[1]):  # as by `.data = ...`
                    tensor.data = use.view.to(self.device)
                elif not torch.equal(copy.content, copy.as_downloaded):
                    changed[use.place[0]] = _bytes_of(tensor)
        contents = moved([self._copies[key].content for key in changed], self.device)
        for target, content in zip(changed.values(), contents, strict=True):
            target.copy_(content)

    def as_on_gpu(self, write: Write) -> Write:
        for copy in self._copies.values():
            if copy.content.untyped_storage()._cdata == write.storage.cdata:
                return write._replace(storage=copy.source)
        return write

    def _on_host(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.device | str):
            return CPU if str(leaf) in (str(self.device), self.device.type) else leaf
        if not isinstance(leaf, Tensor):
            return leaf
        with unrecorded():
            return leaf if leaf.is_cpu else self._copy_of(leaf)

    def _copy_of(self, tensor: Tensor) -> Tensor:
        storage, layout = place = _place(tensor)
        if storage not in self._copies:
            content = _bytes_of(tensor).cpu()
            self._copies[storage] = _Copy(StorageWeakRef(tensor.untyped_storage()), content, content.clone())
        if (use := self._uses.get(id(tensor))) is None or use.tensor() is not tensor:
            view = torch.empty(0, dtype=layout.dtype, device=CPU)
            view.set_(self._copies[storage].content.untyped_storage(), layout.offset, layout.shape, layout.strides)
            use = self._uses[id(tensor)] = _Use(weakref.ref(tensor), place, tensor._version, view)
        return use.view


def _place(tensor: Tensor) -> tuple[int, Layout]:
    return tensor.untyped_storage()._cdata, Layout.of(tensor)


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class HostedScan:
    """A scan that takes and gives tensors of the GPU. The weights come down before it, and its results go up after."""

    def __init__(self, scan: Any, copies: HostCopies) -> None:
        self._scan, self._copies = scan, copies
        self._carried: list[tuple[Tensor, int, Tensor]] = []  # what it gave, its version then, and the CPU's original

    def __call__(self, carry: Any) -> tuple[Any, Any]:
        step, device = self._scan.step, self._copies.device
        if not self._copies.download():
            step.replays.clear()
        with _state_kept_on(device, step):
            on_host = self._scan(with_leaves(carry, self._on_host(leaves(carry))))
        self._copies.upload_changes()
        ups = iter(moved([x for x in leaves(on_host) if isinstance(x, Tensor)], device))
        carry, records = map_leaves(lambda x: next(ups) if isinstance(x, Tensor) else x, on_host)
        pairs = zip(leaves(carry), leaves(on_host[0]), strict=True)
        self._carried = [(up, up._version, original) for up, original in pairs if isinstance(up, Tensor)]
        return carry, records

    def _on_host(self, given: list[Any]) -> list[Any]:
        known = {id(up): original for up, version, original in self._carried if up._version == version}
        others = [x for x in given if isinstance(x, Tensor) and not x.is_cpu and id(x) not in known]
        known |= zip(map(id, others), moved(others, CPU), strict=True)
        return [known.get(id(x), x) for x in given]


@contextmanager
def _state_kept_on(device: torch.device, step: Any) -> Iterator[None]:
    """A layer that does `self.count = self.count + 1` would be left with a tensor of the CPU. A replay does not."""
    layers = [layer for root in step.roots if isinstance(root, nn.Module) for layer in root.modules()]
    earlier, recordings = {id(x): x for _, _, x in _host_tensors(layers)}, step.recordings
    yield
    if step.is_eager or step.recordings > recordings:
        for holder, key, tensor in list(_host_tensors(layers)):
            if id(tensor) not in earlier:
                holder[key] = tensor.to(device)


def _host_tensors(layers: Sequence[nn.Module]) -> Iterator[tuple[Any, Any, Tensor]]:
    """With the dict or list that holds each, and its key there."""
    places: list[tuple[Any, Any]] = [
        (vars(layer), name) for layer in layers for name in vars(layer).keys() - _NOT_STATE
    ]
    seen = set()
    while places:
        holder, key = places.pop()
        if isinstance(thing := holder[key], Tensor) and thing.is_cpu:
            yield holder, key, thing
        elif isinstance(thing, dict | list) and id(thing) not in seen:
            seen.add(id(thing))
            places += [(thing, inner) for inner in (thing if isinstance(thing, dict) else range(len(thing)))]
