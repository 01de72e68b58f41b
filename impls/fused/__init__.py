"""Hand-written CUDA across stage boundaries, on Hopper: both LayerNorms folded into the GEMMs behind them, and the
launches chained or made one. Other cards and precisions get the same fusions from `fused_triton`."""

import functools
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from gpt2block.contract import LAUNCHES, STAGES, STEPS, Bounds, Run, Shape, Span, Spec, TileRun, Unsupported, Weights
from gpt2block.impls import cuda
from gpt2block.impls.fused import decode, trace
from gpt2block.impls.fused.abi import BlockArgs, FoldedArgs
from gpt2block.impls.fused.plain_call import plain_call
from gpt2block.native.abi import Call
from gpt2block.native.library import Entry, defines, dense
from gpt2block.native.nvcc import Unit
from gpt2block.native.stages import pointers
from gpt2block.steps import bind, chain, reject_unknown

NAME, FALLBACK, BOUNDED = "fused", "cuda", "cuda_mma"
SINGLE_LAUNCH = True
HERE = Path(__file__).parent
FOLDED = {  # by stage: its files and tunables
    "qkv": ([HERE / "norm_qkv.cu"], cuda.GEMM_TUNABLES),
    "mlp": ([HERE / "norm_mlp.cu", cuda.HERE / "mlp_out.cu"], cuda.RESIDUAL_TUNABLES),
}
WHOLE = (HERE / "block.cu", HERE / "single.cu", decode.SOURCE)
PARTS = (("ln_1", "qkv"), ("attention",), ("proj",), ("ln_2", "mlp"))


KERNELS = {  # one call launches them all, so a profile tells their stages by name
    "row_moments": ("layernorm",),
    "norm_qkv": ("layernorm", "qkv"),
    "attention": ("attention",),
    "proj": ("proj",),
    "norm_fc": ("layernorm", "mlp"),
    "mlp_out": ("mlp",),
    "decode_block": STAGES,
}


def variant(stage: str, spec: Spec) -> str | None:
    if not all(cuda.hopper_covers(layer, spec) for layer in FOLDED):
        return "fused_triton"
    return None if stage != "attention" or cuda.hopper_covers(stage, spec) else FALLBACK


def units(stage: str, spec: Spec) -> list[Unit]:
    """The LayerNorms have no kernels of their own, so the sources of the whole block are listed under them."""
    if stage in ("attention", "proj"):
        return cuda.units(stage, spec)
    if stage == "layernorm":
        return [Unit(file, cuda.HOPPER, defines(spec.dtype, spec.matmul) + trace.defines(spec)) for file in WHOLE]
    (files, tunables), params = FOLDED[stage], spec.params.get(stage, {})
    reject_unknown(stage, params, tunables)
    return [Unit(file, cuda.HOPPER, defines(spec.dtype, spec.matmul, params)) for file in files]


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps == STEPS:
        return whole(weights, spec)
    if spec.launch == "single":
        raise Unsupported(
            "launch=single needs every stage on fused's own kernels, with no swap and a head size of 64. "
            "Use launch=chain."
        )
    return part(steps, weights, spec)[0] if steps in PARTS else None


def whole(weights: Weights, spec: Spec) -> Span:
    parts, (qkv, _, proj, mlp) = zip(*(part(steps, weights, spec) for steps in PARTS), strict=True)
    in_parts = chain([span.run for span in parts])
    if any(spec.params.values()):  # tuned stages are libraries of their own
        reject_unknown("layernorm", spec.params.get("layernorm", {}), ())
        if spec.launch == "single":
            raise Unsupported("launch=single has fixed tiles, so it takes no params. Use launch=chain.")
        return Span(STEPS, NAME, in_parts, parts)

    sources = dict.fromkeys(unit for stage in STAGES for unit in units(stage, spec))
    for_decode = tuple(unit for unit in sources if unit.source == decode.SOURCE)
    for_block = tuple(unit for unit in sources if unit not in for_decode)
    function, one_token = entry("block", for_block), entry("decode_token", for_decode)
    settings = spec.width, spec.heads, spec.inner, spec.eps, spec.scale, spec.causal, LAUNCHES.index(spec.launch)
    like = weights.qkv[0]
    direct = plain_call(
        function, BlockArgs(Call(), *pointers((qkv, proj, mlp)), *settings), like.dtype, like.get_device()
    )

    def decodes(shape: Shape, bounds: Bounds) -> bool:
        return shape.seq == 1 and spec.launch != "chain" and decode.covers(bounds)

    def run(value: Tensor, residual: Tensor, shape: Shape, bounds: Bounds | None = None) -> tuple[Tensor, Tensor]:
        if bounds is None:
            out = direct(value.reshape(*shape, -1)).flatten(0, 1)
        elif decodes(shape, bounds):
            out = decode.step(one_token, (qkv, proj, mlp), spec, value, bounds)
        else:
            out, _ = in_parts(value, residual, shape, bounds)
        return out, out

    def tiles() -> list[TileRun]:
        return trace.take(function.library) + trace.take(one_token.library)

    own_parts = () if spec.launch == "single" else parts
    return Span(STEPS, NAME, run, own_parts, direct, KERNELS, tiles if spec.traced else None, decodes)


def part(steps: tuple[str, ...], weights: Weights, spec: Spec) -> tuple[Span, Tensor | None]:
    """One of PARTS, and its packed weights."""
    if steps == ("attention",):
        return Span(steps, NAME, bind("attention", cuda.attention, weights, spec)), None
    if steps == ("proj",):
        packed = cuda.pack_proj(*weights.proj, matmul=spec.matmul, **spec.params.get("proj", {}))
        return Span(steps, NAME, bind("proj", functools.partial(cuda.proj, packed=packed), weights, spec)), packed
    run, packed = folded(steps[1], [*weights.of(steps[0]), *weights.of(steps[1])], spec)
    return Span(steps, NAME, run), packed


def folded(stage: str, tensors: Sequence[Tensor], spec: Spec) -> tuple[Run, Tensor | None]:
    """A LayerNorm with qkv or the MLP. `tensors` are the weights of both."""
    function = entry(f"norm_{stage}", tuple(units(stage, spec)))
    tensors = [dense(tensor) for tensor in tensors]
    template = FoldedArgs(Call(), *(tensor.data_ptr() for tensor in tensors), eps=spec.eps)
    template.width, template.features = tensors[2].shape
    packed, features = function.pack(template, tensors[0].device), len(tensors[-1])

    def run(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        x, args = dense(value), FoldedArgs.from_buffer_copy(template)
        out = x.new_empty(len(x), features)
        args.x, args.out, args.rows = x.data_ptr(), out.data_ptr(), len(x)
        function(args, x.device, packed)
        return out, out if stage == "mlp" else residual

    return run, packed


@functools.cache
def entry(name: str, sources: tuple[Unit, ...]) -> Entry:
    return Entry(sources, name)
