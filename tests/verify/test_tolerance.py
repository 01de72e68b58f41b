import pytest
import torch

from gpt2block.verdict import rule


def test_a_huge_token_hides_no_other():
    exact = torch.ones(2, 8, 16)
    exact[:, 0] = 3000
    got = exact.clone()
    got[1, 5] += 9 * 2**-8
    check = rule.compare(got, rule.answer(exact, exact, None, "bf16"), rule.ACTIVATIONS, "input")
    assert (check.error, check.allowance, check.where) == (pytest.approx(9), 8, "row 1, token 5")


@pytest.mark.parametrize(("matmul", "u"), [("bf16", 2**-8), ("fp16", 2**-9), ("tf32", 2**-9), ("fp32", 2**-18)])
def test_the_unit_is_hugging_faces_error_plus_a_rounding_of_the_larger_size(matmul, u):
    exact = torch.ones(1, 1, 4)
    assert rule.answer(exact, exact + 2**-10, 4 * exact, matmul).unit.item() == pytest.approx(2**-10 + 4 * u)


def test_an_overflow_in_hugging_face_excuses_nothing():
    exact = torch.ones(1, 1, 4)
    assert rule.compare(2 * exact, rule.answer(exact, exact * torch.inf, None, "fp16"), rule.PROBE, "probe").share > 1


def test_exact_zeros_pass():
    zeros = torch.zeros(1, 2, 4)
    assert rule.compare(zeros, rule.answer(zeros, zeros, None, "fp32"), rule.PROBE, "probe").error == 0
