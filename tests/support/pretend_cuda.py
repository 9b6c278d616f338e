"""Two ways to run the CUDA path without a GPU. Neither shows kernels, streams, NCCL, memory or speed.

`pretend_device`: tensors that say cuda:0 and hold CPU data. It finds mixed devices and counts waits for the device,
under CUDA's real autocast. It has no backward pass: every gradient is a constant.
`cuda_autocast_on_cpu`: CUDA's autocast lists on the CPU. It finds dtype faults, forward and backward.

Both use private interfaces of torch and change the process for good, so each needs a process of its own.
"""

import contextlib
import re
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten, GPU, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # CUDA takes indices from the CPU
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten._unique2}
PRODUCTS = {aten.convolution.default, aten.addmm.default, aten.mm.default, aten.bmm.default}
timeline = []  # "wait: WHY" for each time that the host would stand still, and whatever marks a test adds


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=GPU, **layout)
        self.host = host
        return self

    def __repr__(self):
        return f"OnGpu({self.host!r})"

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, dict(kwargs or {}))


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, dict(kwargs or {}))


def tensors_in(values):
    """An operator's arguments nest in lists alone, and torch's pytree would take longer than the operators."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def dispatch(operator, args, kwargs):
    kind, target = operator.overloadpacket, kwargs.get("device")
    tensors = list(tensors_in((*args, *kwargs.values())))
    on_gpu = [isinstance(tensor, OnGpu) for tensor in tensors]
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if not any(on_gpu) and (target is None or target.type != "cuda"):
        return operator(*args, **kwargs)
    if any(on_gpu) and kind not in COPIES | INDEXING and any(not isinstance(t, OnGpu) and t.ndim for t in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")

    ends_on_gpu = on_gpu[0] if kind is aten.copy_ else target is None or target.type == "cuda"
    if target is not None and target.type == "meta":
        return operator(*map_tensors(unwrap, args), **kwargs)
    if kind in COPIES and on_gpu[-1] != ends_on_gpu and not (kwargs.get("non_blocking") or args[2:3] == (True,)):
        timeline.append(f"wait: a blocking copy to the {'GPU' if ends_on_gpu else 'CPU'}")
    has_mask = kind in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    if kind in READS or has_mask or operator is aten.repeat_interleave.Tensor:
        timeline.append(f"wait: {operator}")

    on_host = map_tensors(unwrap, kwargs | ({"device": CPU} if target else {}))
    if operator in PRODUCTS and {tensor.dtype for tensor in tensors} in ({torch.float16}, {torch.bfloat16}):
        # A GPU sums these in fp32 too, and most CPUs are several times quicker at it.
        result = operator(*map_tensors(lambda tensor: tensor.host.float(), args), **on_host).to(tensors[0].dtype)
    else:
        result = operator(*map_tensors(unwrap, args), **on_host)
    if not ends_on_gpu:
        return result
    result = map_tensors(OnGpu, result)
    is_plain = result is None or not any(on_gpu) or operator.namespace != "aten"
    return result if is_plain else return_and_correct_aliasing(operator, args, kwargs, result)


def unwrap(value):
    return value.host if isinstance(value, OnGpu) else value


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        """The device waits here, not the host."""


class Event:
    def synchronize(self):
        timeline.append("wait: an event")


def constant_gradients(trainer):
    """In place of backward, whose engine would want real streams."""
    for parameter in (p for group in trainer.optimizer.param_groups for p in group["params"]):
        parameter.grad = torch.full_like(parameter, 1e-3)


@contextlib.contextmanager
def pretend_device(name="NVIDIA H100 80GB HBM3"):
    if not torch.backends.cuda.is_built():
        raise NotImplementedError("this torch was built without CUDA")
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.backends.cudnn.enabled = False
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    answers = {
        "is_available": True, "device_count": 8, "current_device": 0, "is_bf16_supported": True, "_lazy_init": None,
        "set_device": None, "get_device_name": name, "max_memory_allocated": 2**30, "manual_seed": None,
        "manual_seed_all": None, "is_current_stream_capturing": False, "get_rng_state": torch.zeros(1),
        "set_rng_state": None, "current_stream": Stream(), "stream": contextlib.nullcontext(),
        "get_device_capability": (9, 0),
    }  # fmt: skip
    tensor = torch.tensor
    with contextlib.ExitStack() as stack:
        for function, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, function, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch("torch.cuda.Stream", Stream))
        stack.enter_context(mock.patch("torch.cuda.synchronize", lambda *_: timeline.append("wait: the device")))
        stack.enter_context(mock.patch("torch.tensor", lambda *args, pin_memory=False, **kw: tensor(*args, **kw)))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(Factories())
        yield


@contextlib.contextmanager
def cuda_autocast_on_cpu():
    header = (Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h").read_text()
    policies = {
        "LOWER_PRECISION_FP": lambda found: torch.get_autocast_dtype("cpu"),
        "FP32": lambda found: torch.float32,
        "FP32_SET_OPT_DTYPE": lambda found: torch.float32,
        "PROMOTE": lambda found: torch.float32 if torch.float32 in found else torch.get_autocast_dtype("cpu"),
    }
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    # What only the CPU's autocast casts, such as cat, is left as it is.
    kernels = {name[6:]: torch.library.fallthrough_kernel for name in registered if name.startswith("aten::")}
    for macro, policy in policies.items():
        listing = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listing):
            operator = getattr(getattr(aten, name), overload or "default")
            kernels[f"{name}.{overload}" if overload else name] = casting(operator, policy)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that each kernel overrides another
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutocastCPU")
    yield


def casting(operator, policy):
    def is_cast(value):
        return value.is_floating_point() and value.dtype != torch.float64

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            dtype = policy([value.dtype for value in tensors_in((*args, *kwargs.values())) if is_cast(value)])
            args, kwargs = map_tensors(lambda value: value.to(dtype) if is_cast(value) else value, (args, kwargs))
            return operator(*args, **kwargs)

    return kernel
