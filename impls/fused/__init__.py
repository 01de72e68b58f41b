"""Hand-written CUDA across stage boundaries, on Hopper and Blackwell: both LayerNorms folded into the GEMMs behind
them, and the launches chained, or on Hopper made one megakernel. Other cards and precisions get the same fusions from
`fused_triton`."""

import functools
from dataclasses import dataclass, replace

from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES, STEPS
from gpt2block.core.impl import CudaUnit, Impl, require_tunables
from gpt2block.core.planner import bind
from gpt2block.core.precision import FLOAT_PRECISIONS, INT4_PRECISIONS
from gpt2block.core.spec import LAUNCHES, ForwardContext, Span, SpanFn, Spec, TileRun, Weights, chain
from gpt2block.impls import _first_contact, _fp8, cuda, cuda_mma, fused_triton
from gpt2block.impls._architectures import BLACKWELL, HOPPER, Kernels
from gpt2block.impls._cuda_fp8 import make_fp8
from gpt2block.impls.fused import converting, decode, trace
from gpt2block.impls.fused.abi import BlockArgs, FoldedArgs
from gpt2block.impls.fused.plain_call import plain_call, run_whole
from gpt2block.native.library import CFunction, defines, dense, pointers
from gpt2block.native.stages import StageSource

FOLDED = ("qkv", "mlp")
FOLDED_WEIGHTS = ("norm_weight", "norm_bias", "weight", "bias", "out_weight", "out_bias")  # qkv lacks the last two
DECODE = "decode.cu"
MEGAKERNELS = ("megakernel.cu", f"decode/{DECODE}")
PARTS = (("ln_1", "qkv"), ("attention",), ("proj",), ("ln_2", "mlp"))
KERNEL_STAGES = {  # one call launches them all, so a profile tells their stages by name
    "row_moments": ("layernorm",),
    "norm_qkv": ("layernorm", "qkv"),
    "attention": ("attention",),
    "proj": ("proj",),
    "norm_fc": ("layernorm", "mlp"),
    "mlp_out": ("mlp",),
    "whole_block": STAGES,
    "decode_block": STAGES,
}


@dataclass(frozen=True)
class Fusions:
    name: str
    unfused: Impl  # has the kernels for attention and proj, and for any step that a swap cuts off
    kernels: Kernels

    def source(self, stage: str) -> StageSource:
        """The LayerNorms have no kernels of their own, so the sources of the whole block are listed under them."""
        own, unfused = self.kernels.csrc / "fused", self.kernels.sources[stage]
        if stage == "layernorm":
            return StageSource([own / name for name in ("block.cu", *MEGAKERNELS * self.kernels.has_megakernels)])
        return replace(unfused, files=[own / f"norm_{stage}.cu", *unfused.files[1:]]) if stage in FOLDED else unfused

    def dispatch(self, stage: str, spec: Spec) -> Impl | None:
        kernels = self.kernels
        if spec.launch == "single" and spec.arch in kernels.archs and not kernels.has_megakernels:
            raise Unsupported(f"launch=single is written for Hopper, and this is {spec.where}. Use launch=chain.")
        if spec.launch == "single" and spec.precision.is_int4:
            raise Unsupported("launch=single has no kernel for weights=int4. Use launch=auto.")
        if not all(kernels.cover(folded, spec) for folded in FOLDED):
            return fused_triton.IMPL
        if kernels.defer(spec.tunables(stage), self.source(stage)):
            return fused_triton.IMPL
        if not _first_contact.allows(kernels, spec):
            return fused_triton.IMPL if spec.precision.is_int4 else cuda_mma.IMPL
        return self.unfused if stage == "attention" and not kernels.cover(stage, spec) else None

    def dispatch_fp8(self, stage: str, spec: Spec) -> Impl | None:
        if not all(self.kernels.cover(folded, spec) for folded in FOLDED) or not _first_contact.allows(
            self.kernels, spec
        ):
            return fused_triton.IMPL
        return cuda_mma.IMPL if stage == "attention" and not self.kernels.cover(stage, spec) else None

    def units(self, stage: str, spec: Spec) -> list[CudaUnit]:
        assert spec.arch is not None
        if stage == "layernorm":
            macros = (*defines(spec.precision), *trace.defines(spec))
        else:
            require_tunables(stage, spec.tunables(stage), self.source(stage).tunables)
            macros = defines(spec.precision.of([stage]), spec.tunables(stage))
        files = self.source(stage).files
        if stage == "layernorm" and spec.precision.is_int4:
            files = files[:1]  # no megakernel
        return [CudaUnit(file, spec.arch, (*macros, *self.kernels.macros)) for file in files]

    def fuse(self, steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
        if steps == STEPS:
            return self.whole_block(weights, spec)
        if spec.launch == "single":
            raise Unsupported(
                "launch=single needs every stage on fused's own kernels, with no swap and a head size of 64. "
                "Use launch=chain."
            )
        return self.part(steps, weights, spec)[0] if steps in PARTS else None

    def whole_block(self, weights: Weights, spec: Spec) -> Span:
        """One library has the whole chain, with each stage's sources compiled for that stage's tunables."""
        require_tunables("layernorm", spec.tunables("layernorm"), ())
        if spec.launch == "single" and any(spec.params.values()):
            raise Unsupported("launch=single has fixed tiles, so it takes no params. Use launch=chain.")
        parts, (qkv, _, proj, mlp) = zip(*(self.part(steps, weights, spec) for steps in PARTS), strict=True)
        units = dict.fromkeys(unit for stage in STAGES for unit in self.units(stage, spec))
        block = built("block", tuple(unit for unit in units if unit.source.name != DECODE))
        decoding = tuple(unit for unit in units if unit.source.name == DECODE)
        one_token = built("decode_token", decoding) if decoding else None
        settings = BlockArgs(width=spec.width, heads=spec.heads, inner=spec.inner, eps=spec.eps, scale=spec.scale)
        settings.qkv, settings.proj, settings.mlp = pointers((qkv, proj, mlp))
        settings.causal = spec.causal
        settings.launch = LAUNCHES.index(spec.launch)
        whole = plain_call(block, settings, like=weights["qkv"][0])

        chained = run_whole(whole, chain([span.run for span in parts]))

        def decode_in_one_launch(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
            if not (one_token and context.metadata and decode.covers(context)):
                return chained(value, residual, context)
            out = decode.step(one_token, (qkv, proj, mlp), spec, value, context.metadata)
            return out, out

        def tiles() -> list[TileRun]:
            return [tile for function in (block, one_token) if function for tile in trace.take(function.library)]

        return Span(
            STEPS,
            self.name,
            decode_in_one_launch if spec.launch == "single" else chained,
            takes_metadata=True,
            reads_parameters=False,
            reads_matrices=False,
            parts=() if spec.launch == "single" else parts,
            plain_call=whole,
            kernel_stages=KERNEL_STAGES,
            tiles=tiles if spec.trace_tiles else None,
        )

    def part(self, steps: tuple[str, ...], weights: Weights, spec: Spec) -> tuple[Span, Tensor | None]:
        """One of PARTS, and its packed weights."""
        if len(steps) == 2:
            run, packed = self.folded(steps, weights, spec)
            return Span(steps, self.name, run), packed
        (stage,) = steps
        function = self.unfused.functions[stage]
        # Packed here and not in `bind`, since the whole block's launch reads the same copy.
        packed = function.pack(*weights[stage], **function.keywords(stage, spec)) if function.pack else None
        run = bind(stage, replace(function, pack=lambda *_, **__: packed), weights, spec)
        return Span(steps, self.name, run, takes_metadata=function.takes_lengths), packed

    def folded(self, steps: tuple[str, ...], weights: Weights, spec: Spec) -> tuple[SpanFn, Tensor | None]:
        """A LayerNorm with qkv or the MLP."""
        norm, stage = steps
        function = built(f"norm_{stage}", tuple(self.units(stage, spec)))
        tensors = weights.keep([dense(tensor) for tensor in (*weights[norm], *weights[stage])])
        template = FoldedArgs(**dict(zip(FOLDED_WEIGHTS, pointers(tensors), strict=False)), eps=spec.eps)
        template.width, template.features = weights[stage][0].shape
        packed = weights.keep(function.pack(template, tensors[0].device))

        def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
            x = dense(value)
            out = x.new_empty(len(x), len(tensors[-1]))  # naming `tensors` also keeps what `template` points to
            args = FoldedArgs.from_buffer_copy(template)
            args.x, args.out = x.data_ptr(), out.data_ptr()
            args.rows = len(x)
            function(args, x.device, packed)
            return out, out if stage == "mlp" else residual

        return run, packed


@functools.cache
def built(name: str, units: tuple[CudaUnit, ...]) -> CFunction:
    return CFunction(units, name)


def make(name: str, unfused: Impl, kernels: Kernels) -> Impl:
    fusions = Fusions(name, unfused, kernels)
    in_fp8 = make_fp8(name, kernels, unfused, fusions.dispatch_fp8)  # no LayerNorm folds into an FP8 GEMM
    return Impl(
        name=name,
        dispatch=lambda stage, spec: _fp8.instead(in_fp8, spec) or fusions.dispatch(stage, spec),
        fuse=fusions.fuse,
        fallback=unfused,
        precisions=(*FLOAT_PRECISIONS, *INT4_PRECISIONS),
        single_launch=kernels.has_megakernels,
        cuda_units=fusions.units,
        paged_units=unfused.paged_units,
        kernel_stages=KERNEL_STAGES,
    )


def by_card(stage: str, spec: Spec) -> Impl | None:
    if converting.covers(spec):
        return converting.IMPL
    return ON_BLACKWELL if spec.arch in BLACKWELL.archs else ON_HOPPER.dispatch(stage, spec)


ON_HOPPER, ON_BLACKWELL = make("fused", cuda.IMPL, HOPPER), make("fused", cuda.ON_BLACKWELL, BLACKWELL)
IMPL = replace(ON_HOPPER, dispatch=by_card)
