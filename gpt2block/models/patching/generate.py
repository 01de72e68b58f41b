"""The class that a patched language model takes on. `generate` stays Hugging Face's, but for its decoding loop."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from gpt2block.core.block import Block, on_device
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import Family, HFClasses
from gpt2block.families import every_class
from gpt2block.models.generation.decoder import Decoder
from gpt2block.models.generation.pool import DecoderPool
from gpt2block.models.generation.request import Request
from gpt2block.models.generation.sampler import Head
from gpt2block.models.patching import passes
from gpt2block.models.patching.blocks import RECORDER, PatchedBlock
from gpt2block.models.patching.kernels import PatchCall
from gpt2block.models.patching.requests import cache_in, read_request
from gpt2block.native.torch_private import WatchedModule, has_global_hooks, has_hooks

SLOW_LOOP = "The patched model generates with Hugging Face's own loop, which is slower. "
NO_GRAPHS = (
    "The patched model generates without CUDA graphs, which is slower. A kernel of yours synchronises, or launches on "
    "a stream other than the current one."
)
POOL = "_gpt2block_decoders"


class PatchedModel(WatchedModule):
    """Comes before the model's own class among the bases of `patched_model_class`."""

    stock_class: ClassVar[Any]
    _gpt2block_kind: ClassVar[tuple[Family, HFClasses]]

    def _validate_generation_mode(self, mode: Any, *args: Any, **kwargs: Any) -> None:
        self.stock_class._validate_generation_mode(self, mode, *args, **kwargs)
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and (call := patch_call_of(self)):
            call.warn(f"The fast loop has no {mode.value.replace('_', ' ')}.", SLOW_LOOP)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        """Hugging Face's loop for greedy decoding and sampling. Its arguments have been checked by now."""
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        with ExitStack() as stack:
            if (call := patch_call_of(self)) and (blocks := running_blocks(self)):
                try:
                    if synced_gpus:
                        raise Unsupported("The fast loop has no synced_gpus.")
                    head = read_head(self, blocks[0])
                    request = read_request(*prepared, inputs, head)
                    pool = vars(self).setdefault(POOL, DecoderPool())
                    stack.enter_context(on_device(head.words.device))
                    decoder = stack.enter_context(pool.lend(blocks, head, request))
                    decoder.begin(request)
                except Unsupported as reason:
                    call.warn(str(reason), SLOW_LOOP)
                else:
                    output = finish(decoder, request, generation_config, streamer, inputs)
                    if decoder.lacks_graphs:
                        call.warn("", NO_GRAPHS)
                    return output
        return self.stock_class._sample(self, *prepared, synced_gpus=synced_gpus, streamer=streamer, **inputs)

    def after_conversion(self) -> None:
        vars(self).pop(POOL, None)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """This class has the name of the stock one, so pickle cannot look it up. A copy makes its own decoders."""
        return (
            empty_model,
            (self.stock_class,),
            {key: value for key, value in self.__getstate__().items() if key != POOL},
        )


@functools.cache
def patched_model_class(stock: type) -> Any:
    """It keeps the name, which checkpoints and pipelines go by."""
    namespace = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    kind = next(known for known in every_class() if issubclass(stock, known[1].language_model))
    return type(stock.__name__, (PatchedModel, stock), namespace | {"stock_class": stock, "_gpt2block_kind": kind})


def empty_model(stock: type) -> Any:
    """Pickles name this function."""
    return object.__new__(patched_model_class(stock))


def install_loop(model: nn.Module) -> None:
    known = tuple(classes.language_model for _, classes in every_class())
    for module in model.modules():
        if isinstance(module, known):
            stock: type = type(module)
            module.__class__ = patched_model_class(stock)


def remove_loop(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PatchedModel):
            vars(module).pop(POOL, None)
            module.forget_loading()
            module.__class__ = module.stock_class


def body_and_blocks(model: Any) -> tuple[Any, Any]:
    layout = model._gpt2block_kind[0].layout
    body = getattr(model, layout.body)
    return body, getattr(body, layout.blocks)


def patch_call_of(model: Any) -> PatchCall | None:
    _, blocks = body_and_blocks(model)
    return blocks[0]._request if len(blocks) and all(isinstance(block, PatchedBlock) for block in blocks) else None


def running_blocks(model: Any) -> list[Block]:
    """None at all where one would run Hugging Face's code, which it then says itself."""
    body, blocks = body_and_blocks(model)
    call = passes.new_pass(body, (), {})
    like = next(blocks[0].parameters())
    if any(block.refusal(call, like, None) for block in blocks):
        return []
    try:
        return [block._kernels.current() for block in blocks]
    except Unsupported:
        return []


def read_head(model: Any, first: Block) -> Head:
    """Raises Unsupported unless the model around the blocks is a stock one, since the loop calls none of it."""
    first.plan.require_metadata("dense")
    (family, classes), (body, blocks) = model._gpt2block_kind, body_and_blocks(model)
    layout = family.layout
    names = layout.embeddings, layout.positions, layout.dropout, layout.norm
    embeddings, positions, dropout, norm = (name and getattr(body, name) for name in names)
    layers = {body: classes.model, embeddings: nn.Embedding, positions: nn.Embedding, dropout: nn.Dropout}
    layers |= {norm: classes.norm, model.lm_head: nn.Linear}
    layers.pop(None, None)
    is_stock = model.stock_class is classes.language_model and all(type(one) is kind for one, kind in layers.items())
    modules = model, *layers, *blocks, *(getattr(body, name) for name in family.shared)
    replaced = any("forward" in vars(module) for module in modules) or "prepare_inputs_for_generation" in vars(model)
    if not is_stock or replaced or model.lm_head.bias is not None:
        raise Unsupported(
            f"The fast loop stands for a stock {classes.language_model.__name__}, and this one has layers or code of "
            "its own."
        )
    if has_global_hooks() or any(has_hooks(module, RECORDER, passes.__name__) for module in modules):
        raise Unsupported("The model has a hook, which the fast loop would not call.")
    if dropout and dropout.training and dropout.p:
        raise Unsupported("The fast loop has no dropout. For inference, call model.eval().")
    parameters = (
        embeddings.weight,
        positions and positions.weight,
        norm.weight,
        getattr(norm, "bias", None),
        model.lm_head.weight,
    )
    tensors: list[Any] = [None if parameter is None else parameter.detach() for parameter in parameters]
    kind = first.plan.dtype, first.plan.device, True
    alike = all(tensor is None or (tensor.dtype, tensor.device, tensor.is_contiguous()) == kind for tensor in tensors)
    if not alike or embeddings.weight.shape != model.lm_head.weight.shape:
        raise Unsupported("The embeddings and the head must be contiguous, alike in size, and of the blocks' type.")
    eps = norm.eps if isinstance(norm, nn.LayerNorm) else norm.variance_epsilon
    most_positions = len(positions.weight) if positions else body.config.max_position_embeddings
    return Head._make((*tensors, eps, most_positions))


def finish(decoder: Decoder, request: Request, config: Any, streamer: Any, inputs: Mapping[str, Any]) -> Any:
    """Decodes to the end, and gives what Hugging Face's loop does."""
    length = request.prompt.shape[1]
    for tokens in decoder.stream(request):
        length += 1
        if streamer is not None:
            streamer.put(tokens)
    if streamer is not None:
        streamer.end()
    cache = cache_in(inputs)
    if cache is not None and (config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)):
        for layer, (k, v) in enumerate(decoder.keys_and_values(length - 1)):
            cache.update(k.clone(), v.clone(), layer)
    if not config.return_dict_in_generate:
        return decoder.texts(length)
    cache_key = next(key for key in passes.CACHE_KEYS if key in GenerateDecoderOnlyOutput.__dataclass_fields__)
    return GenerateDecoderOnlyOutput(sequences=decoder.texts(length), **{cache_key: cache})
