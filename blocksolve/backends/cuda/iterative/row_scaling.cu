// The weight of each row of a matrix, for the row-scaled test of convergence.
#include "products.cuh"
#include "../runtime/team.cuh"

constexpr int PENALTY_RATIO = 10000;  // as in protocols/iterative.py

// The magnitudes of a row's diagonal and of its largest other entry.
struct RowSizes {
  double own;
  double others;
};

// The lanes of a team take turns over the row's blocks. Duplicates are adjacent, and the lane that
// meets the first of them adds them up.
template <class T>
__device__ __forceinline__ RowSizes read_row(const Matrix<T>& A, const T* values, int row,
                                             const Team& team) {
  int size = A.blocksize, i = row / size, r = row % size, first = A.start[i], stop = A.start[i + 1];
  double own = 0, others = 0;
  for (int e = first + team.lane; e < stop; e += team.lanes) {
    int j = A.indices[e];
    if (A.slots && e > first && A.indices[e - 1] == j) continue;
    for (int c = 0; c < size; c++) {
      double entry = widen(values[A.slots ? A.slots[e] : (e * size + r) * size + c]);
      for (int k = e + 1; A.slots && k < stop && A.indices[k] == j; k++) {
        entry += widen(values[A.slots[k]]);
      }
      if (j == i && c == r) own = fabs(entry);
      else others = fmax(others, fabs(entry));
    }
  }
  return {team.highest(own), team.highest(others)};
}

// A warp owns a part, which is an even share of a world's rows, and its two extremes. Each of its
// teams takes a row at a time.
template <class T>
__global__ void scale_rows(Matrix<T> A, int lane_bits, double* weights, double* extremes,
                           int worlds, int parts) {
  auto [world, part, unused] = find_place(grid_thread() / WARP, parts, 1);
  if (world >= worlds) return;
  Team team(lane_bits), warp(WARP_BITS);
  int first = (long long)A.height * part / parts, stop = (long long)A.height * (part + 1) / parts;
  double heaviest = 0, peak = 0;
  for (int row = first + (warp.lane >> lane_bits); row < stop; row += WARP >> lane_bits) {
    auto [own, others] = read_row(A, A.values + world * A.stored, row, team);
    double largest = fmax(own, others);
    double weight = largest > 0 ? 1 / fmax(largest, Limits<double>::tiny) : 0.0;
    if (team.lane == 0) weights[world * A.height + row] = weight;
    heaviest = fmax(heaviest, weight);
    if (own > PENALTY_RATIO * others) peak = fmax(peak, own);
  }
  heaviest = warp.highest(heaviest);
  peak = warp.highest(peak);
  if (warp.lane == 0) {
    extremes[2 * world * parts + part] = heaviest;
    extremes[(2 * world + 1) * parts + part] = peak;
  }
}
