"""Each private name of PyTorch against its public counterpart. After an upgrade, a failure here says what changed."""

import ast
import gc
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2block.native import torch_private

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "gpt2block/native/torch_private.py"
PRIVATE = re.compile(r"_(?!_)")
MEMBERS = set(filter(PRIVATE.match, [*dir(nn.Module()), *dir(torch.Tensor)]))


def normal(*shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def nested():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(nn.LayerNorm(2), nn.ReLU()))
    model.register_module("absent", None)
    return model


class Doubler(torch_private.LeanModule):
    def forward(self, x):
        return 2 * x


def test_inductor_runs_a_graph_as_the_default_backend_does():
    x, weight = normal(5, 16), normal(16, 24, seed=1)
    compiled = torch.compile(lambda x, weight: x @ weight, backend=torch_private.inductor, fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), x @ weight)


def test_addmm_activation_is_the_erf_gelu_on_a_cpu():
    bias, x, weight = normal(24), normal(5, 16, seed=1), normal(16, 24, seed=2)
    got = torch_private.addmm_activation(bias, x, weight, use_gelu=True)
    torch.testing.assert_close(got, F.gelu(torch.addmm(bias, x, weight)))


@pytest.mark.gpu
def test_addmm_activation_is_a_gemm_and_a_gelu_on_a_gpu():
    shapes = (128,), (32, 64), (64, 128)
    bias, x, weight = (normal(*shape, device="cuda", dtype=torch.float16, seed=i) / 2 for i, shape in enumerate(shapes))
    got = torch_private.addmm_activation(bias, x, weight, use_gelu=True)
    want = F.gelu(torch.addmm(bias.double(), x.double(), weight.double()), approximate="tanh")
    torch.testing.assert_close(got.double(), want, atol=5e-3, rtol=5e-3)


def test_scaled_mm_multiplies_codes_and_both_scales():
    x, weight = (normal(16, 32, seed=seed).to(torch.float8_e4m3fn) for seed in range(2))
    got = torch_private.scaled_mm(x, weight.T, torch.tensor(0.5), torch.tensor(4.0), out_dtype=torch.float32)
    torch.testing.assert_close(got, 2 * x.float() @ weight.float().T)


@pytest.mark.gpu
def test_int4_mm_multiplies_by_the_centred_codes_scaled_and_offset():
    x = normal(3, 128, device="cuda", dtype=torch.bfloat16)
    codes = torch.randint(16, (16, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).cuda()
    pairs = torch.tensor([0.25, 0.5], device="cuda", dtype=torch.bfloat16).repeat(1, 16, 1)
    got = torch_private.int4_mm(x, torch_private.pack_int4(codes[:, ::2] << 4 | codes[:, 1::2], 8), 128, pairs)
    torch.testing.assert_close(got.float(), x.float() @ ((codes.float() - 8) * 0.25 + 0.5).T, atol=0.05, rtol=2**-7)


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], ids=lambda backend: backend.name)
def test_choose_attention_backend_follows_sdpa_kernel(backend):
    q = normal(1, 1, 8, 64)
    with sdpa_kernel(backend):
        assert torch_private.choose_attention_backend(q, q, q) == backend.value


@pytest.mark.gpu
def test_spin_keeps_the_stream_busy():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch_private.spin(1)  # loads the kernel
    start.record()
    torch_private.spin(20_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 5  # ms, which those cycles take at 4 GHz


@pytest.mark.gpu
def test_the_current_device_and_stream_are_pytorchs():
    device = torch.cuda.current_device()
    assert torch_private.current_device() == device
    assert torch_private.current_stream(device) == torch.cuda.current_stream().cuda_stream
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.current_stream(device) == stream.cuda_stream


@pytest.mark.gpu
def test_is_capturing_only_inside_a_capture():
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        inside = torch_private.is_capturing()
    assert (inside, torch_private.is_capturing()) == (True, False)


def test_a_version_counts_the_writes_to_a_tensor_and_its_views():
    parameter = nn.Parameter(torch.zeros(2))
    with torch.inference_mode():
        view = parameter.detach()
    before = torch_private.version(view)
    with torch.no_grad():
        parameter.add_(1)
    assert torch_private.version(view) == before + 1


@pytest.mark.gpu
def test_allocate_and_free_use_pytorchs_allocator():
    stream = torch.cuda.current_stream().cuda_stream
    gc.collect()  # or another test's tensors could be freed in between
    before = torch.cuda.memory_allocated()
    address = torch_private.allocate(4096, stream)
    during = torch.cuda.memory_allocated()
    torch_private.free(address)
    assert address and address % 256 == 0
    assert during >= before + 4096
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_empty_strided_is_pytorchs():
    want = torch.empty_strided((2, 3, 4), (12, 1, 3), dtype=torch.bfloat16, device="cuda")
    got = torch_private.empty_strided((2, 3, 4), (12, 1, 3), torch.bfloat16)
    assert (got.shape, got.stride(), got.dtype, got.device) == (want.shape, want.stride(), want.dtype, want.device)


@pytest.mark.gpu
def test_flash_attention_is_sdpa_on_each_rows_keys():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80 or later")
    seq, keys, lengths = 3, 40, [40, 17]
    q, k, v = (normal(2, n, 2, 64, device="cuda", dtype=torch.float16, seed=i) for i, n in enumerate((seq, keys, keys)))
    starts = [torch.tensor([0, n, 2 * n], dtype=torch.int32, device="cuda") for n in (seq, keys)]
    used = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    flat = [tensor.flatten(0, 1) for tensor in (q, k, v)]
    got = torch_private.flash_attention(*flat, *starts, seq, keys, 0.0, False, False, scale=0.2, seqused_k=used)
    for row, length in enumerate(lengths):
        heads_first = (tensor.transpose(0, 1).double() for tensor in (q[row], k[row, :length], v[row, :length]))
        want = F.scaled_dot_product_attention(*heads_first, scale=0.2).transpose(0, 1)
        torch.testing.assert_close(got[row * seq : (row + 1) * seq].double(), want, atol=5e-3, rtol=5e-3)


def test_a_dispatch_mode_sees_each_operator():
    class Recorder(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen = []
    x = normal(3)
    with Recorder():
        got = x + x
    assert seen == [torch.ops.aten.add.Tensor]
    assert torch.equal(got, 2 * x)


def test_a_watched_module_is_told_after_a_conversion_and_before_a_load():
    class Watched(torch_private.WatchedModule):
        def after_conversion(self):
            seen.append(self.weight.dtype)

        def before_loading(self):
            seen.append(self.weight.item())

    seen = []
    watched = Watched()
    watched.weight = nn.Parameter(torch.ones(1))
    parent = nn.Sequential(watched).half()
    parent.load_state_dict({"0.weight": torch.zeros(1)})
    assert seen == [torch.float16, 1.0]
    assert watched.weight.item() == 0


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_lean_module_runs_hooks_as_any_module_does(kind, everywhere):
    module, seen = Doubler(), []
    owner, name = (nn.modules.module, f"register_module_{kind}") if everywhere else (module, f"register_{kind}")
    with getattr(owner, name)(lambda called, *_: seen.append(called)):
        assert module(3) == 6
    assert module(4) == 8
    assert seen == [module]


def test_a_lean_module_runs_its_compiled_form():
    module, graphs = Doubler(), []
    module.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert module(torch.ones(1)).item() == 2
    assert len(graphs) == 1


def test_submodules_are_the_modules_below():
    model = nested()
    assert list(torch_private.submodules(model)) == list(model.modules())[1:]


def test_parameter_versions_change_with_a_write_or_a_new_tensor():
    model = nested()
    modules = list(model.modules())
    before = torch_private.parameter_versions(modules)
    assert [address for address, _ in before] == [parameter.data_ptr() for parameter in model.parameters()]
    assert torch_private.parameter_versions(modules) == before
    with torch.no_grad():
        model[0].weight.add_(1)
    written = torch_private.parameter_versions(modules)
    assert written[0] != before[0] and written[1:] == before[1:]
    model[0].weight.data = model[0].weight.data.clone()
    assert torch_private.parameter_versions(modules)[0] != written[0]


def test_parameter_versions_take_parameters_made_in_inference_mode():
    with torch.inference_mode():
        layer = nn.Linear(2, 2)
    assert len(torch_private.parameter_versions([layer])) == 2


def test_has_hooks_sees_registered_hooks_but_for_the_ignored_ones():
    module = nn.ReLU()
    assert not torch_private.has_hooks(module, "elsewhere")
    with module.register_forward_hook(lambda *_: None):
        assert torch_private.has_hooks(module, "elsewhere")
        assert not torch_private.has_hooks(module, __name__)
    with module.register_forward_pre_hook(lambda *_: None):
        assert torch_private.has_hooks(module, "elsewhere")
        assert not torch_private.has_hooks(module, "elsewhere", __name__)
    assert not torch_private.has_hooks(module, "elsewhere")


def test_has_global_hooks():
    for register in (
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda *_: None):
            assert torch_private.has_global_hooks()
        assert not torch_private.has_global_hooks()


def test_the_versions_of_buffers_follow_writes_and_conversions():
    norm = torch.nn.BatchNorm1d(3)
    assert [*map(id, torch_private.own_buffers(norm))] == [*map(id, norm.buffers())]
    seen = [torch_private.versions(torch_private.own_buffers(norm))]
    for change in (norm.running_mean.zero_, norm.double):
        change()
        seen.append(torch_private.versions(torch_private.own_buffers(norm)))
    assert seen[0] != seen[1] != seen[2]


def test_every_name_is_tested_here():
    text = SOURCE.read_text()
    names = {
        *re.findall(r"^(?:def|class) (\w+)", text, re.MULTILINE),
        *re.findall(r"(\w+) = (?:torch|operator)\.", text),
    }
    names |= set(re.findall(r"^from torch.* as (\w+)", text, re.MULTILINE))
    assert names == set(re.findall(r"torch_private\.(\w+)", Path(__file__).read_text())) - {"py"}


def private_names(source):
    """The private parts of paths that start at torch, and the private members of its modules and tensors."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    from_torch = {name: path for name, path in imported.items() if path.partition(".")[0] == "torch"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    dotted = [path for path in map(ast.unparse, attributes) if re.fullmatch(r"[\w.]+", path)]
    paths = [*from_torch.values(), *(path for path in dotted if path.partition(".")[0] in from_torch)]
    found = {part for path in paths for part in path.split(".") if PRIVATE.match(part)}

    assigned = {ast.unparse(node) for node in attributes if isinstance(node.ctx, ast.Store)}
    own = {path for path in assigned if path.startswith("self.")}
    members = {node.attr for node in attributes if ast.unparse(node) not in own}
    members |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}  # an override
    return found | (members & MEMBERS)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch; torch._C.anything()", {"_C"}),
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.utils._python_dispatch import TorchDispatchMode", {"_python_dispatch"}),
        ("from torch import cuda as gpu; gpu._sleep(1)", {"_sleep"}),
        ("tensor._version, block._forward_hooks", {"_version", "_forward_hooks"}),
        ("class Mine(Module):\n def _apply(self, fn): ...", {"_apply"}),
        ("import torch; torch.ones(self._size).T; tile._replace(); self._modules = {}", set()),
    ],
)
def test_the_search_finds_private_names(source, names):
    assert private_names(source) == names


def test_no_other_file_uses_a_private_name_of_torch():
    files = {file.resolve() for folder in ("gpt2block", "impls") for file in (ROOT / folder).rglob("*.py")}
    found = {file: names for file in files if (names := private_names(file.read_text(encoding="utf-8")))}
    assert found.pop(SOURCE.resolve())
    assert found == {}
