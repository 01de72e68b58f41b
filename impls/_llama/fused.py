"""A Llama block as a chain of five kernels, on Hopper and Blackwell.

    RMSNorm + qkv + RoPE        attention + the cache's append        proj + residual
    RMSNorm + gate and up + SwiGLU        down + residual

FP8 goes to `cuda`, and other cards, precisions and head sizes to `triton`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES, STEPS
from gpt2block.core.impl import CudaUnit, Impl, require_tunables
from gpt2block.core.planner import bind
from gpt2block.core.precision import FLOAT_PRECISIONS, INT4_PRECISIONS
from gpt2block.core.spec import ForwardContext, Span, SpanFn, Spec, Weights, chain
from gpt2block.impls import _cuda_operators, _first_contact, fused
from gpt2block.impls._architectures import BLACKWELL, HEAD_DIMS, HOPPER, Kernels, head_macros
from gpt2block.impls._llama import cuda, triton
from gpt2block.impls._llama.composed import bias_or_zeros, merged_qkv
from gpt2block.impls.fused.abi import BlockArgs, FoldedArgs
from gpt2block.impls.fused.plain_call import plain_call, run_whole
from gpt2block.native.library import contiguous, defines, dense, pointers
from gpt2block.native.named_args import settings_of

KERNEL_STAGES = {**fused.KERNEL_STAGES, "rope": ("qkv",), "norm_gate_up": ("layernorm", "mlp")}


def halves_interleaved(rows: Tensor, size: int) -> Tensor:
    """Within each `size` rows, row i comes to lie beside row i + size / 2."""
    return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class Fusions:
    name: str
    unfused: Impl  # has the kernels for attention and proj, and for any step that a swap cuts off
    kernels: Kernels
    pack: Callable[[str, Tensor, Tensor | None, Spec], cuda.Layer]

    def dispatch(self, stage: str, spec: Spec) -> Impl | None:
        kernels = self.kernels
        if spec.launch == "single":
            raise Unsupported(f"launch=single has no kernel for {spec.family.name} blocks. Use launch=auto.")
        if not all(kernels.cover(each, spec) for each in STAGES):
            return triton.IMPL
        if spec.precision.is_fp8:
            return self.unfused if _first_contact.allows(kernels, spec) else triton.IMPL
        if kernels.defer(spec.tunables(stage), kernels.sources[stage]):
            return triton.IMPL
        if _first_contact.allows(kernels, spec):
            return None
        return triton.IMPL if spec.precision.is_int4 else cuda.MMA

    def units(self, stage: str, spec: Spec) -> list[CudaUnit]:
        """The RMSNorms have no kernels of their own, so the whole block's source is listed under them."""
        assert spec.arch is not None
        if stage in ("attention", "proj"):
            return [*self.unfused.cuda_units(stage, spec)]
        source, own = self.kernels.sources[stage], self.kernels.csrc / "llama"
        require_tunables(stage, spec.tunables(stage), () if stage == "layernorm" else source.tunables)
        macros = (*defines(spec.precision, spec.tunables(stage)), *self.kernels.macros)
        if stage == "qkv":
            gemm = CudaUnit(own / "norm_qkv.cu", spec.arch, (*macros, *head_macros(spec.head_dim)))
            return [gemm, *_cuda_operators.units(spec)]
        files = [own / "block.cu"] if stage == "layernorm" else [own / "norm_mlp.cu", *source.files[1:]]
        return [CudaUnit(file, spec.arch, macros) for file in files]

    def fuse(self, steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
        if steps != STEPS and steps not in fused.PARTS:
            return None
        settings = BlockArgs(**settings_of(spec))
        if steps != STEPS:
            return self.part(steps, settings, weights, spec)
        parts = tuple(self.part(part, settings, weights, spec) for part in fused.PARTS)
        block = fused.built("block", tuple(unit for stage in STAGES for unit in self.units(stage, spec)))
        whole = plain_call(block, settings, like=weights["qkv"][0])
        return Span(
            STEPS,
            self.name,
            run_whole(whole, chain([span.run for span in parts])),
            takes_metadata=True,
            reads_parameters=False,
            reads_matrices=False,
            parts=parts,
            plain_call=whole,
            kernel_stages=KERNEL_STAGES,
        )

    def part(self, steps: tuple[str, ...], settings: BlockArgs, weights: Weights, spec: Spec) -> Span:
        """One of `fused.PARTS`. It points `settings` at what it packs."""
        stage = steps[-1]
        if len(steps) == 2:
            packed = weights.keep((self.pack_qkv if stage == "qkv" else self.pack_mlp)(weights, spec))
            for name, address in zip(packed, pointers([*packed.values()]), strict=True):
                setattr(settings, name, address)
            return Span(steps, self.name, self.behind_norm(stage, settings, packed, spec), reads_matrices=False)
        function = self.unfused.functions[spec.family.signatures[stage].function]
        if stage == "proj":
            weight, bias = weights[stage]
            layer = self.pack(stage, weight, bias, spec)
            (settings.proj,) = pointers([layer.packed])
            function = replace(function, pack=lambda *_, **__: layer)
        run = bind(stage, function, weights, spec)
        return Span(steps, self.name, run, takes_metadata=function.takes_lengths, reads_matrices=False)

    def pack_qkv(self, weights: Weights, spec: Spec) -> dict[str, Tensor | None]:
        """The small tensors are copied first, since a GEMM may read them before it waits for the previous kernel."""
        small = zip(("q_norm", "k_norm", "inv_freq"), weights["qkv"][-3:], strict=True)
        copies = {
            name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in small if tensor is not None
        }
        weight, bias = merged_qkv(weights["qkv"])
        weight = halves_interleaved(weight, spec.head_dim)
        bias = None if bias is None else halves_interleaved(bias, spec.head_dim)
        return {**copies, "qkv": self.fold("qkv", weights["ln_1"][0], weight, bias, spec)}

    def pack_mlp(self, weights: Weights, spec: Spec) -> dict[str, Tensor | None]:
        gate, up, down = weights["mlp"]
        gate_and_up = self.fold("mlp", weights["ln_2"][0], torch.stack([gate, up], 1).flatten(0, 1), None, spec)
        return {"mlp": gate_and_up, "down": self.pack("mlp", down, None, spec).packed}

    def fold(self, stage: str, norm_weight: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec) -> Tensor | None:
        """Packs the layer behind an RMSNorm."""
        tensors = [dense(tensor) for tensor in (norm_weight, weight.T, bias_or_zeros(weight, bias))]
        args = FoldedArgs(width=spec.width, features=len(weight))
        args.norm_weight, args.weight, args.bias = pointers(tensors)
        return fused.built(f"norm_{stage}", tuple(self.units(stage, spec))).pack(args, weight.device)

    def behind_norm(self, stage: str, settings: BlockArgs, packed: dict[str, Tensor | None], spec: Spec) -> SpanFn:
        """`packed` is what `settings` points to."""
        function = fused.built(f"norm_{stage}", tuple(self.units(stage, spec)))

        def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
            x, cache = dense(value), context.metadata and context.metadata.cache
            out = x.new_empty(len(x), spec.qkv_width if stage == "qkv" else spec.width)
            counts = contiguous(context.positions, cache.past if cache else None)
            args = BlockArgs.from_buffer_copy(settings)
            args.batch, args.seq = context.batch, context.seq
            args.x, args.out, args.positions, args.cache.past = pointers((x, out, *counts))
            function(args, x.device, packed[stage])
            return out, out if stage == "mlp" else residual

        return run


def make(name: str, unfused: Impl, kernels: Kernels) -> Impl:
    kernels = replace(kernels, head_dims=HEAD_DIMS)
    fusions = Fusions(name, unfused, kernels, cuda.Backend(kernels.sources, kernels).pack)
    return Impl(
        name=name,
        dispatch=fusions.dispatch,
        fuse=fusions.fuse,
        fallback=unfused,
        families=("llama",),
        precisions=(*FLOAT_PRECISIONS, *INT4_PRECISIONS),
        cuda_units=fusions.units,
        paged_units=unfused.paged_units,
        kernel_stages=KERNEL_STAGES,
    )


def by_card(stage: str, spec: Spec) -> Impl | None:
    return ON_BLACKWELL if spec.arch in BLACKWELL.archs else ON_HOPPER.dispatch(stage, spec)


ON_HOPPER, ON_BLACKWELL = make("fused", cuda.IMPL, HOPPER), make("fused", cuda.ON_BLACKWELL, BLACKWELL)
IMPL = replace(ON_HOPPER, dispatch=by_card)
