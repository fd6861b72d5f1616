// From a level's matrix to the Â and the weight that its smoother needs.
#include "../iterative/products.cuh"
#include "levels.cuh"

struct Modes {
  const double* given;  // or null
  long long stride;
  int width;
  bool rigid;
};

// A thread owns a scalar row of A's blocks.
template <class T>
__global__ void load(Matrix<T> source, Exact A) {
  Place at = find_place(grid_thread(), A.nodes * A.size, 1);
  if (at.world >= A.worlds) return;
  int size = A.size, first = A.start[at.row / size], stop = A.start[at.row / size + 1];
  double* row = A.values + block_at(A, at.world, 0) + at.row % size * size;
  for (int e = first; e < stop; e++) {
    for (int c = 0; c < size; c++) row[e * size * size + c] = 0;
  }
  for (int e = source.start[at.row]; e < source.start[at.row + 1]; e++) {
    int column = source.indices[e], block = lower_bound(A.columns, first, stop, column / size);
    T entry = source.values[at.world * source.stored + (source.slots ? source.slots[e] : e)];
    row[block * size * size + column % size] += widen(entry);
  }
}

// Factor the symmetric part of a block. Return the first row that fails, or else the size.
__device__ __forceinline__ int cholesky(const double* block, double shift, double* L, int size) {
  int failed = size;
  for (int r = 0; r < size; r++) {
    for (int c = 0; c <= r; c++) {
      double entry = 0.5 * block[r * size + c] + 0.5 * block[c * size + r];
      double rest = c == r ? entry + shift * (1 + entry) : entry;
      for (int m = 0; m < c; m++) rest -= L[r * size + m] * L[c * size + m];
      if (c == r && !(LEAST_PIVOT * fabs(entry) < rest && isfinite(rest))) {
        failed = min(failed, r), rest = Limits<double>::nan();
      }
      L[c * size + r] = 0;
      L[r * size + c] = c == r ? sqrt(rest) : rest / L[c * size + c];
    }
  }
  return failed;
}

__device__ __forceinline__ void invert_lower(double* L, int size) {
  for (int r = 0; r < size; r++) {
    double reciprocal = 1 / L[r * size + r];
    for (int c = 0; c < r; c++) {
      double total = 0;
      for (int m = c; m < r; m++) total -= L[r * size + m] * L[m * size + c];
      L[r * size + c] = total * reciprocal;
    }
    L[r * size + r] = reciprocal;
  }
}

// Mode c in a node's row r. Rotation k turns axis k towards the next.
__device__ __forceinline__ double mode(const Modes& modes, Place node, int size, int r, int c) {
  long long origin = node.world * modes.stride, first = (long long)node.row * size;
  if (modes.given && !modes.rigid) return modes.given[origin + (first + r) * modes.width + c];
  if (c < size) return r == c;
  int axis = c - size, towards = (c + 1) % size;
  if (r == axis) return -modes.given[origin + first + towards];
  return r == towards ? modes.given[origin + first + axis] : 0.0;
}

// A thread owns a node. Its L is found where the inverse then goes.
__global__ void factor_diagonal(Exact A, double shift, double* inverse, Modes modes, double* scaled,
                                int* lowest, int blame) {
  Place node = find_place(grid_thread(), A.nodes, 1);
  if (node.world >= A.worlds) return;
  int size = A.size, e = lower_bound(A.columns, A.start[node.row], A.start[node.row + 1], node.row);
  double* L = inverse + grid_thread() * size * size;
  int failed = cholesky(A.values + block_at(A, node.world, e), shift, L, size);
  if (failed < size) atomicMin(lowest + node.world, max(node.row * size + failed, blame));
  for (int c = 0; scaled && c < modes.width; c++) {
    for (int r = 0; r < size; r++) {
      double total = 0;
      for (int m = r; m < size; m++) total += L[m * size + r] * mode(modes, node, size, m, c);
      scaled[(grid_thread() * size + r) * modes.width + c] = total;
    }
  }
  invert_lower(L, size);
}

// A thread owns a block on or left of the diagonal, and its mirror. A row of the result needs no
// later row of the block, so going backwards it can work in place.
__global__ void scale_blocks(Exact A, const double* source, const double* inverse, double diagonal,
                             int* lowest, int blame, float* rounded) {
  Place job = find_place(grid_thread(), A.start[A.nodes], 1);
  if (job.world >= A.worlds) return;
  int size = A.size, i = A.columns[A.mirror[job.row]], j = A.columns[job.row];
  if (j > i) return;
  long long own = block_at(A, job.world, job.row), other = block_at(A, job.world, A.mirror[job.row]);
  const double* left = inverse + (job.world * A.nodes + i) * size * size;
  const double* right = inverse + (job.world * A.nodes + j) * size * size;
  for (int r = size - 1; r >= 0; r--) {
    double part[LARGEST_BLOCK];
    for (int c = 0; c < size; c++) {
      part[c] = 0;
      for (int m = 0; m <= r; m++) {
        double mean = 0.5 * source[own + m * size + c] + 0.5 * source[other + c * size + m];
        part[c] = fma(left[r * size + m], mean, part[c]);
      }
    }
    for (int c = 0; c < size; c++) {
      double total = 0;
      for (int m = 0; m <= c; m++) total = fma(part[m], right[c * size + m], total);
      if (i == j) total = r == c ? diagonal : 0.0;
      if (!isfinite(total)) atomicMin(lowest + job.world, max(i * size, blame));
      A.values[own + r * size + c] = A.values[other + c * size + r] = total;
      if (rounded) rounded[other + r * size + c] = rounded[own + c * size + r] = float(total);
    }
  }
}

// A thread owns one integer. NaN becomes the lowest.
template <class Integer>
__global__ void quantize(const float* rounded, long long count, float largest, Integer* integers) {
  long long at = grid_thread();
  if (at >= count) return;
  float scaled = rounded[at] * largest;
  integers[at] = Integer(rint(scaled > -largest ? fmin(scaled, largest) : -largest));
}

__device__ __forceinline__ long long sums_at(long long world, int step, int chunks) {
  return (world * LANCZOS_STEPS + step) * 2 * chunks;
}

// A warp owns a chunk of a world's rows, and its two sums.
__global__ void measure(int step, const double* v, const double* image, int n, int worlds,
                        int chunks, double* sums) {
  Team team(WARP_BITS);
  Place job = find_place(grid_thread() >> WARP_BITS, chunks, 1);
  if (job.world >= worlds) return;
  double square = 0, product = 0;
  long long origin = job.world * n, stop = origin + (job.row + 1LL) * n / chunks;
  for (long long i = origin + (long long)job.row * n / chunks + team.lane; i < stop; i += WARP) {
    square = fma(v[i], v[i], square), product = fma(v[i], image[i], product);
  }
  square = team.sum(square), product = team.sum(product);
  double* own = sums + sums_at(job.world, step, chunks) + job.row;
  if (team.lane == 0) own[0] = square, own[chunks] = product;
}

struct Coefficients {
  double alpha;  // the tridiagonal matrix's diagonal entry
  double beta;   // the square of the one before it
};

__device__ __forceinline__ Coefficients coefficients(const Team& team, const double* sums,
                                                     long long world, int step, int chunks) {
  const double* own = sums + sums_at(world, step, chunks);
  const double* earlier = sums + sums_at(world, max(step - 1, 0), chunks);
  double square = 0, product = 0, before = 0;
  for (int chunk = team.lane; chunk < chunks; chunk += WARP) {
    square += own[chunk], product += own[chunks + chunk], before += earlier[chunk];
  }
  square = team.sum(square), product = team.sum(product), before = team.sum(before);
  if (square > 0 && before > 0) return {product / square, square / before};
  return {0, 0};
}

// As in analysis/indexing.py.
__device__ __forceinline__ long long scramble(long long number) {
  long long mixed = (long long)((unsigned long long)(number + 1) * 0x2545F4914F6CDD1DULL);
  return mixed ^ (mixed >> 29);
}

// A warp owns a chunk of a world's rows of `last`, which step 0 does not read.
__global__ void advance(int step, const double* v, const double* image, int n, int worlds,
                        int chunks, const double* sums, double* last) {
  Team team(WARP_BITS);
  Place job = find_place(grid_thread() >> WARP_BITS, chunks, 1);
  if (job.world >= worlds) return;
  Coefficients c = step < 0 ? Coefficients{} : coefficients(team, sums, job.world, step, chunks);
  long long origin = job.world * n, stop = origin + (job.row + 1LL) * n / chunks;
  for (long long i = origin + (long long)job.row * n / chunks + team.lane; i < stop; i += WARP) {
    if (step < 0) last[i] = (scramble(scramble(i - origin)) & 0xFFFF) - 32767.5;
    else last[i] = image[i] - c.alpha * v[i] - (step ? c.beta * last[i] : 0.0);
  }
}

// A warp owns a world's weight. It bisects, by the pivots of the shifted tridiagonal matrix.
__global__ void weigh(const double* sums, int worlds, int chunks, double* weights) {
  Team team(WARP_BITS);
  long long world = grid_thread() >> WARP_BITS;
  if (world >= worlds) return;
  Coefficients steps[LANCZOS_STEPS];
  double low = 1, high = 1;  // the mean eigenvalue
  for (int step = 0; step < LANCZOS_STEPS; step++) {
    steps[step] = coefficients(team, sums, world, step, chunks);
    high += fabs(steps[step].alpha);
  }
  for (int turn = 0; turn < BISECTIONS; turn++) {
    double middle = (low + high) / 2, pivot = middle - steps[0].alpha;
    for (int step = 1; step < LANCZOS_STEPS; step++) {
      if (pivot > 0) pivot = middle - steps[step].alpha - steps[step].beta / pivot;
    }
    (pivot > 0 ? high : low) = middle;
  }
  if (team.lane == 0) weights[world] = 1 / (EIGENVALUE_MARGIN * high);
}

// A thread owns a world.
__global__ void report(const int* status, int worlds, int* lowest, int blame) {
  long long world = grid_thread();
  if (world >= worlds || !status[world]) return;
  lowest[world] = min(lowest[world], max(status[world] - 1, blame));
}
