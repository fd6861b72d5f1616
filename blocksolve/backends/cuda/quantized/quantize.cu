// Rounding a matrix to integers on power-of-two scales, once its units are known.
//
// Each row of a block gets the power of two at which its largest entry just fits. In a symmetric
// world a block and its mirror are both made from the lower one, on one scale, so that they round
// alike. What rounding takes from a row's blocks is added to its diagonal block.
#include "../runtime/block_rows.cuh"
#include "../runtime/team.cuh"

// As in iterative_protocol.py, which gives the reasons.
constexpr int EXPONENT_RANGE = 86;
constexpr int LARGEST_QUANTIZED_BLOCK = 16;
constexpr int THREADS = 128;  // as in work.py

template <class Integer>
constexpr double LARGEST_INTEGER = (1 << (8 * sizeof(Integer) - 1)) - 1;

// What a lane knows of its scalar row. Lanes past the block's last row have a `width` of 0.
template <class T>
struct Line {
  int r;
  int size;
  int width;
  bool symmetric;
  const double* unit;  // by variable, and then the world's
  T* lost;             // this row of what rounding took, THREADS apart, in shared memory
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
__device__ __forceinline__ double square_in_unit(const Line<T>& line, double value) {
  double relative = value * inverse(line.unit[line.size]);
  return relative * relative;
}

// The least exponent at which nothing in the row rounds to more than `largest`.
template <class T>
__device__ __forceinline__ int choose_scale(const Team& team, const Line<T>& line,
                                            Source<T> source, double largest) {
  double peak = 0;
  for (int c = 0; c < line.width; c++) {
    peak = fmax(peak, fabs(widen(source.values[c * source.across])) * inverse(line.unit[c]));
  }
  int needed = exponent_of(peak * inverse(line.unit[line.size]) * (2 / (largest + 0.5)));
  if (!line.symmetric) return max(-126, min(needed, 127));
  int own = line.width ? exponent_of(line.unit[line.r]) : 0;
  int shared = team.highest(max(-EXPONENT_RANGE, needed - own));
  return min(shared, EXPONENT_RANGE) + own;
}

// Write the row's part of a record, and add what it misses of `own` to `lost`.
// Return the sum of the squares of that.
template <class T, class Integer>
__device__ __forceinline__ double round_row(const Line<T>& line, Source<T> source, const T* own,
                                            int exponent, double bound, Integer* record) {
  double row_scale = power_of_two(exponent) * line.unit[line.size], squares = 0;
  if (line.width) record[line.r] = exponent;
  for (int c = 0; c < line.width; c++) {
    double scale = row_scale * line.unit[c];
    double nearest = rint(widen(source.values[c * source.across]) * inverse(scale));
    double integer = nearest > -bound ? fmin(nearest, bound) : -bound;  // NaN too gets a number
    record[(c + 1) * line.size + line.r] = int(integer);
    double error = widen(own[c]) - integer * scale;
    line.lost[c * THREADS] = narrow<T>(widen(line.lost[c * THREADS]) + error);
    squares += square_in_unit(line, error);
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
      double twin = widen(line.lost[line.r * THREADS + c - line.r]);  // lane c's entry r
      lost = widen(narrow<T>((lost + twin) / 2));
    }
    squares += square_in_unit(line, lost);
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
    for (int c = 0; c < line.width; c++) entries += square_in_unit(line, widen(own[c]));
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
