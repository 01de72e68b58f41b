// Picks a GEMM's tile from a list, by a cost model and with no autotuning.
#pragma once

#include <algorithm>
#include <array>

#include "gemm_problem.cuh"

namespace gpt2 {

// `CostModel::cycles<Tile>(problem)` estimates the time that a tile would take.
template <class CostModel, class... Choices>
struct TilePicker {
  struct Choice {
    std::array<int, 4> sizes;
    int index;
    float cycles;
  };

  // Caches the last few choices, which spares the host some 60 estimates in every call of a block.
  static Choice fastest(const GemmProblem& problem) {
    static thread_local std::array<Choice, 4> recent;
    const std::array<int, 4> sizes = {problem.rows, problem.layer.in, problem.layer.out, problem.sms};
    for (const Choice& choice : recent) {
      if (choice.sizes == sizes) return choice;
    }
    const float estimates[] = {CostModel::template cycles<Choices>(problem)...};
    const float* best = std::min_element(estimates, estimates + sizeof...(Choices));
    std::rotate(recent.begin(), recent.end() - 1, recent.end());
    recent[0] = {sizes, int(best - estimates), *best};
    return recent[0];
  }

  // Returns use(tile) for the fastest.
  template <class Use>
  static cudaError_t with_best(const GemmProblem& problem, Use use) {
    const int best = fastest(problem).index;
    cudaError_t status = cudaSuccess;
    int index = 0;
    const auto use_if_best = [&](auto tile) {
      if (index == best) status = use(tile);
      ++index;
    };
    (use_if_best(Choices{}), ...);
    return status;
  }
};

}  // namespace gpt2
