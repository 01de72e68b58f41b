"""What each built-in `Impl` declares is what its functions and its sources have."""

import inspect
import pkgutil
import re
from dataclasses import replace

import pytest

from gpt2block import impls
from gpt2block.core import registry
from gpt2block.core.family import ACTIVATIONS, BLOCK
from gpt2block.families import FAMILIES
from gpt2block.impls import eager
from gpt2block.native import nvcc
from tests.impls.reference import hf_block, spec_of

MEMBERS = [f"{group}.{member}" for group in registry.GROUPS for member in registry.group(group).members]
FUNCTIONS = [
    (impl, stage, signature, impl.functions[signature.function])
    for impl in map(registry.load, [*registry.IMPLS, *MEMBERS])
    for family in impl.families or FAMILIES
    for stage, signature in FAMILIES[family].signatures.items()
    if signature.function in impl.functions
]


def each_function(select=lambda impl, stage: True):
    params = [pytest.param(*entry, id=f"{entry[0].name}-{entry[1]}") for entry in FUNCTIONS if select(*entry[:2])]
    return pytest.mark.parametrize(("impl", "stage", "signature", "function"), params)


def cuda_units(impl, stage):
    return impl.cuda_units(stage, replace(spec_of(hf_block(128, 2, "bf16")), arch=90))


def cuda_text(impl, stage):
    """Of the sources that a stage compiles, and of their headers."""
    return "\n".join(path.read_text() for unit in cuda_units(impl, stage) for path in nvcc.dependencies(unit.source))


def required_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD)


def test_the_registry_lists_the_modules_of_impls():
    modules = {module.name for module in pkgutil.iter_modules(impls.__path__) if not module.name.startswith("_")}
    assert modules == {*registry.IMPLS, *registry.GROUPS}


@pytest.mark.parametrize("name", [*registry.IMPLS, *MEMBERS])
def test_an_impl_has_its_registered_name_and_only_functions_of_its_families(name):
    impl = registry.load(name)
    assert impl.name == name
    assert set(impl.functions) <= {
        s.function for family in impl.families or FAMILIES for s in FAMILIES[family].signatures.values()
    }


@each_function()
def test_a_stage_function_has_its_familys_arguments(impl, stage, signature, function):
    assert required_arguments(function.call) == signature.arguments


@pytest.mark.parametrize(
    ("family", "name"), [(family, name) for family, ports in registry.PORTS.items() for name in ports]
)
def test_a_port_has_only_its_familys_functions(family, name):
    impl, signatures = registry.port(name, family), FAMILIES[family].signatures.values()
    assert impl.families == (family,)
    assert set(impl.functions) <= {signature.function for signature in signatures}


def test_eagers_block_has_its_familys_arguments():
    assert required_arguments(eager.block) == FAMILIES["gpt2"].signatures[BLOCK].arguments


@each_function(lambda impl, stage: impl.name in registry.IMPLS)
def test_the_module_exports_the_function_that_the_block_calls(impl, stage, signature, function):
    assert getattr(registry.module_of(impl.name), signature.function) == function.call


@each_function()
def test_every_declared_keyword_is_taken(impl, stage, signature, function):
    keywords = dict.fromkeys(["any_tunable"] if function.tunables is None else function.tunables)
    if function.takes_matmul:
        keywords["matmul"] = None
    if function.pack:
        weights = [name for name in signature.tensors if name not in ACTIVATIONS]
        inspect.signature(function.pack).bind(*weights, **keywords)
        keywords["packed"] = None
    declared = inspect.signature(function.call)
    declared.bind(*signature.arguments, **keywords)
    if function.takes_lengths:  # by name, since **options would swallow them
        assert {"start", "length"} <= declared.parameters.keys()


@each_function(cuda_units)
def test_a_cuda_stage_reads_its_declared_tunables_and_lengths(impl, stage, signature, function):
    text = cuda_text(impl, stage)
    assert [name for name in function.tunables if not re.search(rf"#\s*if.*\b{name.upper()}\b", text)] == []
    if function.takes_lengths:
        assert 'extern "C" int attention_takes_bounds()' in cuda_text(impl, stage)
