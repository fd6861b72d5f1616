// Whether a world is too stiff to iterate on in integers.
#include "../runtime/block_rows.cuh"
#include "../runtime/team.cuh"

constexpr int SAMPLED_ROWS = 2048;  // as in protocols/iterative.py

// A warp owns a world's `stiff`, and its lanes share out the sampled block rows.
template <class T>
__global__ void find_stiff(Rows rows, const T* values, const int* asymmetric, double mass,
                           double share, double* stiff, int worlds) {
  Team team(WARP_BITS);
  long long world = grid_thread() >> WARP_BITS;
  if (world >= worlds) return;
  int size = rows.size, area = size * size, gap = (rows.height - 1) / SAMPLED_ROWS + 1;
  int light = 0, sampled = 0, height = asymmetric[world] ? 0 : rows.height;
  for (long long i = team.lane * gap; i < height; i += WARP * gap, sampled += size) {
    for (int r = 0; r < size; r++) {
      const T* A = world_values(rows, values, world) + r * (size + 1);
      double total = 0;
      for (int e = rows.start[i]; e < rows.start[i + 1]; e++) total += widen(A[e * area]);
      light += fabs(total) < mass * fabs(widen(A[rows.diagonal[i] * area]));
    }
  }
  light = team.sum(light), sampled = team.sum(sampled);
  if (team.lane == 0) stiff[world] = light > share * sampled;
}
