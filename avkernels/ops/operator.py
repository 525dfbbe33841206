"""The path of every op call: validation, the launcher cache, torch.library registration and derivatives."""

import contextlib
import typing
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu, get_forced_backend, get_gpu_info, use_backend
from avkernels.dispatch.cuda_context import make_context_current, thread_state
from avkernels.dispatch.explain import CallRecorded, Recorder, active_recorder
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.problems.tensor import ALIGNMENT_BYTES, get_layout
from avkernels.kernels.recording import active_recording
from avkernels.kernels.torch_compat import (
    PLAIN_TENSOR_TYPES,
    disable_autocast,
    get_current_device,
    has_dispatch_modes,
    is_autocast_enabled,
    is_conv_tf32_allowed,
    is_exporting,
    is_jit_tracing,
    is_lazy,
    is_matmul_tf32_allowed,
    is_transformed,
    is_view,
    make_tensor_guard,
)

Tensors = tuple[Tensor | None, ...]
Settings = tuple[object, ...]

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
}
_MAX_CACHE_KEYS = 4096
_MAX_ENTRIES_PER_KEY = 16

_library = torch.library.Library("avkernels", "FRAGMENT")
# Validation and planning cost more host time than a launch. A key holds what is cheap to read in Python. An entry is a
# guard that compares the tensors' remaining metadata in C++, the launcher, and whether that runs Hopper kernels.
_launcher_cache: dict[Hashable, tuple[tuple[Callable[..., bool], Launcher, bool], ...]] = {}
# Recordings that outlive a call. They hold launchers, so they are cleared together.
recording_cache: dict[Hashable, Any] = {}


def clear_launcher_cache() -> None:
    _launcher_cache.clear()
    recording_cache.clear()


def is_plain_eager_mode() -> bool:
    """Return whether no compiler, tracer, dispatch mode, transform or `record_calls` must see the ops."""
    if torch.compiler.is_compiling() or has_dispatch_modes() or is_jit_tracing():
        return False
    return not is_transformed() and active_recorder.get() is None


@contextlib.contextmanager
def override_config[**Parameters, Result](
    selector: Overridable[Parameters, Result], replacement: Callable[Parameters, Result]
) -> Iterator[None]:
    """Plan with `replacement` instead of `selector`, in all threads. Entry and exit clear the launcher cache."""
    previous, selector.current = selector.current, replacement
    clear_launcher_cache()
    try:
        yield
    finally:
        selector.current = previous
        clear_launcher_cache()


@dataclass(frozen=True)
class Backward[Arguments]:
    """An op's own first derivative.

    `get_saved_tensors(arguments, output)` selects the tensors to save besides the arguments.
    `compute_grads(arguments, saved_tensors, grad_outputs, names)` returns gradients by argument name. Those of `names`
    that it omits come from the reference, as do all gradients with `create_graph=True`.
    The op's last `auxiliary_output_count` outputs exist only to be saved. With any, unused outputs have None gradients.
    An eager call that `prefers_composite(arguments)` lets autograd record `run_composite(arguments)` instead.
    """

    compute_grads: Callable[[Arguments, Sequence[Tensor], Sequence[Tensor], Sequence[str]], Mapping[str, Tensor]]
    get_saved_tensors: Callable[[Arguments, Any], Sequence[Tensor]] = lambda arguments, output: ()
    auxiliary_output_count: int = 0
    prefers_composite: Callable[[Arguments], bool] = lambda arguments: False
    run_composite: Callable[[Arguments], Any] = lambda arguments: NotImplemented


class Operator[Arguments: tuple[Any, ...]]:
    """`torch.ops.avkernels.<name>`, with a fast path that skips PyTorch's dispatcher for plain eager calls.

    Args:
        arguments_type: a NamedTuple of tensors and then settings. Its fields give the schema.
        parse: builds the arguments from the public function's tensors and settings, where these differ from the fields.
        validate: raises for invalid arguments, and returns them after autocast.
        plan: plans a call for a GPU.
        fake: returns empty outputs. Like `reference` and a launcher, it gives None for an output that is not requested.
        reference: the differentiable PyTorch implementation.
        typed: as in `functools.lru_cache`, settings of different types (2 and 2.0) get different cache entries.
    """

    def __init__(
        self,
        name: str,
        arguments_type: type[Arguments],
        *,
        parse: Callable[..., Arguments] | None = None,
        validate: Callable[[Arguments], Arguments] = lambda arguments: arguments,
        plan: Callable[[Arguments, Gpu | None], Plan],
        fake: Callable[[Arguments], Any],
        reference: Callable[[Arguments], Any],
        backward: Backward[Arguments] | None = None,
        output_count: int = 1,
        typed: bool = False,
    ) -> None:
        self._make_arguments: Callable[..., Arguments] = arguments_type
        self._parse: Callable[..., Arguments] = parse or self._make_arguments
        self._validate, self._plan, self._fake, self._reference = validate, plan, fake, reference
        self._backward, self._output_count, self._typed = backward, output_count, typed
        fields = {field: _SCHEMA_TYPES[hint] for field, hint in typing.get_type_hints(arguments_type).items()}
        self._tensor_names = [field for field, schema_type in fields.items() if schema_type.startswith("Tensor")]
        self._tensor_count = len(self._tensor_names)
        if not self._tensor_names or self._tensor_names != list(fields)[: self._tensor_count]:
            raise TypeError(f"{arguments_type.__name__} must start with its tensor fields; got {list(fields)}")
        parameters = ", ".join(f"{schema_type} {field}" for field, schema_type in fields.items())
        signature = f"({parameters}) -> ({', '.join(['Tensor'] * output_count)})"
        self._overload = self._define_overload(name, signature)
        torch.library.register_autograd(
            self._overload, self._run_backward, setup_context=self._setup_context, lib=_library
        )
        # A backward that is registered from Python costs host time on every call, also with gradients disabled.
        self._no_grad_overload = self._define_overload(f"{name}_no_grad", signature)
        # For plain eager calls with gradients. It takes a third of the registered op's host time.
        methods = {"forward": staticmethod(self._run_forward), "backward": staticmethod(self._run_backward)}
        self._function: Any = type(f"avkernels_{name}", (torch.autograd.Function,), methods)

    def __call__(self, tensors: Tensors, settings: Settings = ()) -> Any:
        """Run the op on a public function's unvalidated arguments."""
        if launcher := self.get_launcher(tensors, settings, may_record_grad=True):
            return launcher(*tensors)
        return self.dispatch_call(self.parse_arguments(tensors, settings))

    def get_launcher(self, tensors: Tensors, settings: Settings, may_record_grad: bool = False) -> Launcher | None:
        """Return the launcher for a plain eager call, or None if the call must go through `dispatch_call`.

        With `may_record_grad`, a call that needs gradients gets one too, which skips validation but not autograd.
        """
        if not is_plain_eager_mode() or is_autocast_enabled():
            return None
        if (recording := active_recording.get()) is None:
            return self._get_cached_launcher(self._parse, tensors, settings, may_record_grad)
        launcher = recording.call_unrecorded(self._get_cached_launcher, self._parse, tensors, settings)
        return launcher and recording.wrap_launcher(launcher)

    def parse_arguments(self, tensors: Tensors, settings: Settings) -> Arguments:
        return self._validate(self._parse(*tensors, *settings))

    def dispatch_call(self, arguments: Arguments) -> Any:
        """Run the op on validated arguments, visibly to autograd, tracers, transforms and tensor subclasses."""
        is_dynamo = torch.compiler.is_dynamo_compiling()
        if not is_dynamo and (recorder := active_recorder.get()) is not None:
            self._record_call(recorder, arguments)
        if is_transformed():
            return self._reference(arguments)  # a registered backward supports neither tangents nor torch.func
        # Dynamo recompiles once gradients are enabled. An exported graph has no such guard.
        if is_dynamo and not torch.is_grad_enabled() and not is_exporting():
            return self._no_grad_overload(*arguments)
        if torch.compiler.is_compiling() or is_jit_tracing() or has_dispatch_modes():
            return self._overload(*arguments)
        if _needs_dispatcher(tensors := arguments[: self._tensor_count]):
            return self._overload(*arguments)
        if _needs_grad(tensors):
            with disable_autocast():
                return self._make_recording_launcher(arguments)(*tensors)
        return self._run_registered(*arguments)

    def _get_cached_launcher(
        self, parse: Callable[..., Arguments], tensors: Any, settings: Settings, may_record_grad: bool = False
    ) -> Launcher | None:
        """Return None unless the tensors are plain, and are on the CPU or on the current GPU."""
        first = tensors[0]
        if type(first) not in PLAIN_TENSOR_TYPES:
            return None
        device_index, present = get_current_device() if first.is_cuda else -1, []
        try:
            grad_mode = torch.is_grad_enabled() and 1 + may_record_grad
            fields = [self, parse, get_forced_backend(), settings, device_index, grad_mode, first.shape]
            if first.dtype is torch.float32:
                fields += is_conv_tf32_allowed(), is_matmul_tf32_allowed()
            if self._typed:
                fields += map(type, settings)
            for tensor in tensors:
                if tensor is None:
                    fields.append(None)
                elif type(tensor) in PLAIN_TENSOR_TYPES:
                    fields.append(tensor.data_ptr() % ALIGNMENT_BYTES)
                    present.append(tensor)
                else:
                    return None
            entries = _launcher_cache.get(key := tuple(fields), ())
        except (RuntimeError, TypeError):  # a sparse tensor or an unhashable setting, which validation reports
            return None
        for guard, launcher, needs_context in entries:
            if guard(*present):
                if needs_context and thread_state.device_index != device_index:
                    make_context_current(device_index)
                return launcher
        needs_grad = _needs_grad(present)
        if first.get_device() != device_index or _needs_dispatcher(present) or (needs_grad and not may_record_grad):
            return None
        arguments = self._validate(parse(*tensors, *settings))
        if not needs_grad:
            launcher, needs_context = self._make_launcher(arguments)
        elif list(map(id, tensors)) == list(map(id, arguments[: self._tensor_count])):
            launcher, needs_context = self._make_recording_launcher(arguments), False
        else:
            return None
        if len(_launcher_cache) >= _MAX_CACHE_KEYS:
            clear_launcher_cache()
        entry = make_tensor_guard(*present), launcher, needs_context
        _launcher_cache[key] = (entry, *entries[: _MAX_ENTRIES_PER_KEY - 1])
        return launcher

    def _make_recording_launcher(self, arguments: Arguments) -> Launcher:
        """Return the launcher of a validated call that autograd records."""
        settings, backward = arguments[self._tensor_count :], self._backward
        if backward is not None and backward.prefers_composite(arguments):
            return lambda *tensors: backward.run_composite(self._make_arguments(*tensors, *settings))
        return lambda *tensors: self._function.apply(*tensors, *settings)

    def _make_launcher(self, arguments: Arguments) -> tuple[Launcher, bool]:
        """Return the launcher, and whether it needs a current CUDA context."""
        device = arguments[0].device
        plan = self._plan(arguments, get_gpu_info(device))
        if plan.kernels:
            make_context_current(device.index)
        token = active_recording.set(None)  # a compile runs other calls, to find and warm up their kernels
        try:
            return plan.load_launcher(), bool(plan.kernels)
        finally:
            active_recording.reset(token)

    def _run_registered(self, *values: Any) -> Any:
        """The registered op's implementation. The public function has already applied autocast."""
        tensors, settings = values[: self._tensor_count], values[self._tensor_count :]
        make_arguments = self._make_arguments
        if not is_autocast_enabled() and (launcher := self._get_cached_launcher(make_arguments, tensors, settings)):
            return _finish_outputs(launcher(*tensors))
        with disable_autocast(), torch.cuda.device_of(tensors[0]):
            launcher = self._get_cached_launcher(make_arguments, tensors, settings)
            launcher = launcher or self._make_launcher(self._validate(make_arguments(*values)))[0]
            return _finish_outputs(launcher(*tensors))

    def _run_fake(self, *values: Any) -> Any:
        return _finish_outputs(self._fake(self._make_arguments(*values)))

    def _define_overload(self, name: str, signature: str) -> Any:
        _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        _library.impl(name, self._run_registered, "CompositeExplicitAutograd")
        torch.library.register_fake(f"avkernels::{name}", self._run_fake, lib=_library)
        return getattr(torch.ops.avkernels, name).default

    def _record_call(self, recorder: Recorder, arguments: Arguments) -> None:
        device, tensor_count = arguments[0].device, self._tensor_count
        key = self, device, get_forced_backend(), *map(get_layout, arguments[:tensor_count]), *arguments[tensor_count:]
        if key not in recorder.by_signature:
            recorder.by_signature[key] = self._plan(arguments, recorder.target or get_gpu_info(device)).explanation
        recorder.explanations.append(recorder.by_signature[key])
        if recorder.is_dry_run:
            raise CallRecorded

    def _run_forward(self, ctx: Any, *values: Any) -> Any:
        self._setup_context(ctx, values, output := self._run_registered(*values))
        return output

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = self._backward.get_saved_tensors(self._make_arguments(*inputs), output) if self._backward else ()
        ctx.settings, ctx.backend = inputs[self._tensor_count :], get_forced_backend()
        if self._backward and self._backward.auxiliary_output_count:
            ctx.mark_non_differentiable(*output[-self._backward.auxiliary_output_count :])
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[: self._tensor_count], *saved)

    def _run_backward(self, ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grad_outputs):
            return (None,) * (self._tensor_count + len(ctx.settings))
        saved, create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        tensors = dict(zip(self._tensor_names, saved, strict=False))
        names = [name for name, needs_grad in zip(tensors, ctx.needs_input_grad, strict=False) if needs_grad]
        grads: dict[str, Tensor] = {}
        # The saved tensors already have the forward's dtypes, and autograd's threads do not inherit `use_backend`.
        with disable_autocast(), use_backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
            if self._backward and not create_graph:
                arguments = self._make_arguments(*tensors.values(), *ctx.settings)
                grads |= self._backward.compute_grads(arguments, saved[self._tensor_count :], grad_outputs, names)
            # Aliases, so that a tensor that is passed twice gets each gradient once.
            inputs = {
                name: tensors[name].view_as(tensors[name]) if create_graph else tensors[name].detach().requires_grad_()
                for name in names
                if name not in grads
            }
            if inputs:
                with torch.enable_grad():
                    outputs = self._reference(self._make_arguments(*(tensors | inputs).values(), *ctx.settings))
                grads |= _compute_grads(outputs if self._output_count > 1 else (outputs,), inputs, grad_outputs)
        return *map(grads.get, tensors), *[None] * len(ctx.settings)


def _compute_grads(outputs: Any, inputs: dict[str, Tensor], grad_outputs: Sequence[Tensor]) -> dict[str, Tensor]:
    pairs = [
        (out, grad)
        for out, grad in zip(outputs, grad_outputs, strict=True)
        if out is not None and grad is not None and out.requires_grad
    ]
    if not pairs:
        return {}
    outputs, grad_outputs = zip(*pairs, strict=True)
    create_graph = torch.is_grad_enabled()
    grads = torch.autograd.grad(outputs, [*inputs.values()], grad_outputs, None, create_graph, materialize_grads=True)
    return dict(zip(inputs, grads, strict=True))


def _needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Return whether a subclass or the fake implementation must see the call, or a tensor is lazy."""
    return tensors[0].is_meta or any(
        type(tensor) not in PLAIN_TENSOR_TYPES or is_lazy(tensor) for tensor in tensors if tensor is not None
    )


def _needs_grad(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _finish_outputs(outputs: Any) -> Any:
    """A registered op cannot return None, so an output that was not requested becomes an empty tensor.

    A view is detached, since autograd would forbid changing it in place.
    """
    if type(outputs) is not tuple:
        return outputs.detach() if is_view(outputs) else outputs
    present = next(output for output in outputs if output is not None)
    return tuple([present.new_empty(0) if output is None else _finish_outputs(output) for output in outputs])
