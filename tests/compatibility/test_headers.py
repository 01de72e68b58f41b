import pytest

from gpt2block.cli.main import main

TYPES = {"bf16": "__nv_bfloat16", "fp16": "__half", "fp32": "float", "tf32": "float"}
MACROS = {"bf16": 1, "fp16": 2, "fp32": 3, "tf32": 4}


@pytest.mark.parametrize(("dtype", "matmul"), [("bf16", "bf16"), ("fp16", "fp16"), ("fp32", "tf32"), ("fp32", "fp16")])
def test_the_headers_keep_every_released_name_type_and_offset(dtype, matmul):
    expected = {
        "storage": TYPES[dtype],
        "operand": TYPES[matmul],
        "dtype_macro": MACROS[dtype],
        "matmul_macro": MACROS[matmul],
    }
    tunables = [f"params.qkv.{name}={value}" for name, value in expected.items()]
    case = ["gpu=h100", f"dtype={dtype}", f"matmul={matmul}"]
    assert main(["task=build", "qkv=kernels/released_abi.cu", *case, *tunables]) == 0
