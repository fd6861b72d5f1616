// Rounding a matrix to integers on power-of-two scales. One kernel finds the scaling of each world
// and of its variables, and the other rounds.
//
// Each row of a block gets the power of two at which its largest entry just fits. In a symmetric
// world a block and its mirror are both made from the lower one, on one scale, so that they round
// alike. What rounding takes from a row's blocks is added to its diagonal block.
#include "../runtime/block_rows.cuh"
#include "../runtime/team.cuh"

// As in protocols/iterative.py, which gives the reasons.
constexpr int SAMPLED_ROWS = 2048;
constexpr int BALANCING_ROUNDS = 64;
constexpr int UNIT_RANGE = 40;
constexpr int DIAGONAL_DISCOUNT = 480;
constexpr int EXPONENT_RANGE = 86;
constexpr int LARGEST_QUANTIZED_BLOCK = 16;
constexpr int SCALING_THREADS = 1024;  // as in quantize.py
constexpr int THREADS = 128;           // as in runtime/launch.py

// The largest exponent of a world's scaling.
template <class T>
constexpr int WORLD_RANGE = sizeof(T) == sizeof(float) ? 120 : 1000;
template <class Integer>
constexpr double LARGEST_INTEGER = (1 << (8 * sizeof(Integer) - 1)) - 1;

struct Sample {
  double coupling;  // the sum of magnitudes in off-diagonal blocks
  double largest;
};

// Entry k of the blocks in one group's share of the sampled rows.
template <class T>
__device__ __forceinline__ Sample sample(const Rows& rows, const T* A, int k, int group,
                                         int groups) {
  int area = rows.size * rows.size, gap = (rows.height - 1) / SAMPLED_ROWS + 1;
  Sample found = {0, 0};
  for (long long i = group * gap; i < rows.height; i += groups * gap) {
    int diagonal = rows.diagonal[i];
#pragma unroll 4
    for (int e = rows.start[i], stop = rows.start[i + 1]; e < stop; e++) {
      double magnitude = fabs(widen(A[e * area + k]));
      if (!isfinite(magnitude)) magnitude = 0;
      double share = e == diagonal ? power_of_two(-DIAGONAL_DISCOUNT) : 1.0;
      found.largest = fmax(found.largest, magnitude * share);
      found.coupling += e != diagonal ? magnitude : 0.0;
    }
  }
  return found;
}

// The scale at which a row or a column, `stride` apart, sums to 1 under the other side's scales.
__device__ __forceinline__ double balancing_scale(const double* line, int stride,
                                                  const double* others, int size) {
  double total = 0;
  for (int k = 0; k < size; k++) total += line[k * stride] * others[k];
  return total > 0 ? 1 / total : 1.0;
}

// Scale rows and columns to sums of 1 (Sinkhorn), which undoes any diagonal scaling.
// The first `size` threads call this, and thread k owns both scales of variable k.
__device__ __forceinline__ void balance(const double* coupling, int size, double* left,
                                        double* right) {
  unsigned mask = (1u << size) - 1;
  int k = threadIdx.x;
  right[k] = 1;
  __syncwarp(mask);
  for (int round = 0; round < BALANCING_ROUNDS; round++) {
    left[k] = balancing_scale(coupling + k * size, 1, right, size);
    __syncwarp(mask);
    right[k] = balancing_scale(coupling + k, size, left, size);
    __syncwarp(mask);
  }
}

// A thread block owns a world's `scaling`. Groups of size² threads share the sampled rows, and
// their sums are added in order.
template <class T>
__global__ void __launch_bounds__(SCALING_THREADS)
    find_scaling(Rows rows, const T* values, const int* asymmetric, double* scaling) {
  __shared__ double coupling[SCALING_THREADS], peaks[SCALING_THREADS / WARP];
  __shared__ double left[LARGEST_QUANTIZED_BLOCK], right[LARGEST_QUANTIZED_BLOCK];
  long long world = blockIdx.x;
  int size = rows.size, area = size * size, groups = blockDim.x / area, k = threadIdx.x;
  Sample found = {0, 0};
  if (k < groups * area) {
    found = sample(rows, world_values(rows, values, world), k % area, k / area, groups);
  }
  coupling[k] = found.coupling;
  double largest = Team(WARP_BITS).highest(found.largest);
  if (k % WARP == 0) peaks[k / WARP] = largest;
  __syncthreads();

  for (int warp = 0; warp < blockDim.x / WARP; warp++) largest = fmax(largest, peaks[warp]);
  int exponent = largest > 0 ? exponent_of(largest) : 0;
  double world_scale = power_of_two(max(-WORLD_RANGE<T>, min(exponent, WORLD_RANGE<T>)));
  if (k < area) {
    for (int group = 1; group < groups; group++) found.coupling += coupling[group * area + k];
    coupling[k] = found.coupling / world_scale;
  }
  __syncthreads();

  if (k >= size) return;
  balance(coupling, size, left, right);
  double ratio = right[0] / right[k];
  if (!asymmetric[world]) ratio = sqrt(ratio * left[0] / left[k]);
  int nearest = exponent_of(ratio * sqrt(2.0));
  scaling[world * (size + 1) + k] = power_of_two(max(-UNIT_RANGE, min(nearest, UNIT_RANGE)));
  if (k == 0) scaling[world * (size + 1) + size] = world_scale;
}

// What a lane knows of its scalar row. Lanes past the block's last row have a `width` of 0.
template <class T>
struct Line {
  int r;
  int size;
  int width;
  bool symmetric;
  const double* scaling;  // by variable, and then the world's
  T* lost;                // this row of what rounding took, THREADS apart, in shared memory
};

// Entry c of the row that is rounded is `values[c * across]`.
template <class T>
struct Source {
  const T* values;
  int across;
};

__device__ __forceinline__ double inverse(double power) {
  return power_of_two(-exponent_of(power));
}

template <class T>
__device__ __forceinline__ double scaled_square(const Line<T>& line, double value) {
  double relative = value * inverse(line.scaling[line.size]);
  return relative * relative;
}

// The least exponent at which nothing in the row rounds to more than `largest`.
template <class T>
__device__ __forceinline__ int choose_scale(const Team& team, const Line<T>& line,
                                            Source<T> source, double largest) {
  double peak = 0;
  for (int c = 0; c < line.width; c++) {
    peak = fmax(peak, fabs(widen(source.values[c * source.across])) * inverse(line.scaling[c]));
  }
  int needed = exponent_of(peak * inverse(line.scaling[line.size]) * (2 / (largest + 0.5)));
  if (!line.symmetric) return max(-126, min(needed, 127));
  int own = line.width ? exponent_of(line.scaling[line.r]) : 0;
  int shared = team.highest(max(-EXPONENT_RANGE, needed - own));
  return min(shared, EXPONENT_RANGE) + own;
}

// Write the row's part of a record, and add what it misses of `own` to `lost`.
// Return the sum of the squares of that.
template <class T, class Integer>
__device__ __forceinline__ double round_row(const Line<T>& line, Source<T> source, const T* own,
                                            int exponent, double bound, Integer* record) {
  double row_scale = power_of_two(exponent) * line.scaling[line.size], squares = 0;
  if (line.width) record[line.r] = exponent;
  for (int c = 0; c < line.width; c++) {
    double scale = row_scale * line.scaling[c];
    double nearest = rint(widen(source.values[c * source.across]) * inverse(scale));
    double integer = nearest > -bound ? fmin(nearest, bound) : -bound;  // NaN too gets a number
    record[(c + 1) * line.size + line.r] = int(integer);
    double error = widen(own[c]) - integer * scale;
    line.lost[c * THREADS] = narrow<T>(widen(line.lost[c * THREADS]) + error);
    squares += scaled_square(line, error);
  }
  return squares;
}

// Write the row of the diagonal block. Return the sum of the squares of what was added to it.
template <class T>
__device__ __forceinline__ double compensate(const Line<T>& line, const T* exact, T* diagonal) {
  double squares = 0;
  for (int c = 0; c < line.width; c++) {
    double lost = widen(line.lost[c * THREADS]);
    if (line.symmetric) {
      double opposite = widen(line.lost[line.r * THREADS + c - line.r]);  // lane c's entry r
      lost = widen(narrow<T>((lost + opposite) / 2));
    }
    squares += scaled_square(line, lost);
    diagonal[c] = narrow<T>(lost + widen(exact[c]));
  }
  return squares;
}

// A team owns a block row: its records, its two diagonal blocks and its `squares`.
// Lane r takes row r of each block.
template <class T, class Integer>
__global__ void __launch_bounds__(THREADS)
    round_blocks(Rows rows, const int* mirror, const T* values, const int* asymmetric,
                 Packed<T, Integer> Q, T* exact, double* squares, int worlds, int lane_bits) {
  __shared__ T lost[LARGEST_QUANTIZED_BLOCK * THREADS];
  Team team(lane_bits);
  long long job = grid_thread() >> lane_bits, world = divide(job, rows.height);
  if (world >= worlds) return;
  int i = job - world * rows.height, size = rows.size, area = size * size, r = team.lane;
  Line<T> line = {r, size, r < size ? size : 0, !asymmetric[world], Q.scaling + world * (size + 1),
                  lost + threadIdx.x};
  const T* A = world_values(rows, values, world);
  const T* diagonal = A + rows.diagonal[i] * area + r * size;
  for (int c = 0; c < line.width; c++) {
    line.lost[c * THREADS] = 0;
    exact[job * area + r * size + c] = diagonal[c];
  }

  Integer* record = Q.records + first_record(rows, world, i) * (area + size);
  double errors = 0, entries = 0;
  for (int e = rows.start[i]; e < rows.start[i + 1]; e++) {
    const T* own = A + e * area + r * size;
    for (int c = 0; c < line.width; c++) entries += scaled_square(line, widen(own[c]));
    if (own == diagonal) continue;
    int other = line.symmetric ? mirror[e] : e;
    Source<T> source = {own, 1};
    if (0 <= other && other < e) source = {A + other * area + r, size};
    int exponent = choose_scale(team, line, source, LARGEST_INTEGER<Integer>);
    // With no mirror, a symmetric world's block is rounding noise, and becomes zero.
    double bound = other < 0 ? 0.0 : LARGEST_INTEGER<Integer>;
    errors += round_row(line, source, own, exponent, bound, record);
    record += area + size;
  }
  team.sync();
  errors = team.sum(errors + compensate(line, diagonal, Q.diagonal + job * area + r * size));
  entries = team.sum(entries);
  if (r == 0) squares[2 * job] = errors, squares[2 * job + 1] = entries;
}
