"""Shortens the names of kernels."""

import re

BRACKETED = re.compile(r"<[^<>()]*>|\([^<>()]*\)")
WRAPPED = re.compile(r"cutlass::Kernel2?<(\w+)>")  # the argument is the kernel's real name
OPERATION = re.compile(r"CUDAFunctor_(\w+)|(\w+?)(?:CUDAKernelImpl|_kernel_cuda)")  # of PyTorch's generic kernels


def short(name: str) -> str:
    """A demangled name without its return type, namespaces, template arguments and parameters."""
    if wrapped := WRAPPED.search(name):
        return wrapped[1]
    bare, found = name, 1
    while found:
        bare, found = BRACKETED.subn("", bare)
    base = re.split("[<(]", bare)[0].strip().removeprefix("void ").rpartition("::")[2] or name
    if "elementwise_kernel" in base and (operation := OPERATION.search(name)):
        return f"elementwise {(operation[1] or operation[2]).lower()}"
    return base
