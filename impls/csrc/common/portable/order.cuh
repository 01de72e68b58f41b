// The order in which CTAs take tiles. Grids are one-dimensional, since only x goes past 65,535.
#pragma once

namespace gpt2::portable {

struct Coord {
  int row, column;
};

// Grouped ordering: walks a table in groups of `group` rows, and each group column by column. The CTAs that run
// together then share a few rows' worth of input, which stays in L2.
__device__ __forceinline__ Coord grouped_coord(unsigned index, unsigned rows, unsigned columns, unsigned group) {
  const unsigned top = index / (group * columns) * group;
  const unsigned within = index - top * columns;
  const unsigned height = min(group, rows - top);
  return {int(top + within % height), int(within / height)};
}

}  // namespace gpt2::portable
