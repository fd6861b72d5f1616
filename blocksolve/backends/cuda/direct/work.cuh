// One call's work as the kernels of a factor take it: what it chooses, and what they report.
#pragma once
#include "../runtime/common.cuh"

// As in protocols/direct.py.
constexpr int ALTERED = NO_FAILURE - 1;
constexpr int NEWS_SHIFT = 16;
enum Operation { FULL, TRANSPOSED, LOWER_HALF, UPPER_HALF };
enum Finding {
  FLOORED = 1 << 0,
  GROWTH = 1 << 1,
  INACCURACY = 1 << 2,
  GIVEN_NAN = 1 << 3,
  OVERFLOW = 1 << 4,
  LOST_PIVOT = 1 << 5,
  SINGULAR_PIVOT = 1 << 6,
  BAD_PIVOT = 1 << 7,
  ASYMMETRY = 1 << 8,
  BAD_ENTRY = 1 << 9,
  BAD_INDEX = 1 << 10,
  TOO_LARGE = 1 << 11,
};
constexpr int SOLVE_FINDINGS = GROWTH | INACCURACY | GIVEN_NAN | OVERFLOW;
constexpr unsigned long long CODES = 0x9847654443210;  // a digit for no finding, and then for each

// A pivot passes as it is if it exceeds `relative` · |A[r, r]| + `absolute`. See `Pivoting`.
template <class T>
struct Rule {
  T relative;
  T absolute;
  T largest;  // a greater one fails, since its reciprocal cannot be kept
  bool floors;
  bool has_signs;  // then its magnitude is compared
  T substitute;
};

// Factor if there are values, then solve for `columns` right-hand sides. See work.py.
template <class T>
struct Work {
  const T* values;    // (worlds, slots), or null
  const T* b;         // (worlds, n, columns)
  T* x;               // may be b
  const bool* where;  // null if everything is chosen
  int* lowest;        // by world: the lowest rank of a failed row
  const int* rank;    // by row
  const int* block_of_row;
  int* news;      // (worlds, blocks, 2); see `BlockStatus`
  int* findings;  // (worlds, blocks)
  bool by_block;  // whether `where` has an entry for each block of a world
  int operation;
  T rcond;  // 0 if the solve is not judged
  int columns;
  int worlds;
  int n;
  int slots;
  int blocks;
  Rule<T> rule;
};

// What a factor tells of its matrix, each (worlds, n). See protocols/direct.py.
template <class T>
struct Profile {
  T* diagonal;
  T* pivots;
  T* weights;
};

// A whole matrix by rows, over values that stay where they are. See analysis/storage/rows.py.
struct Rows {
  const int* start;
  const int* columns;
  const int* slots;
};

// Where a world's row is in b and x.
template <class T>
__device__ __forceinline__ long long vector_index(const Work<T>& work, int world, int row,
                                                  int column) {
  return ((long long)world * work.n + row) * work.columns + column;
}

template <class T>
__device__ __forceinline__ long long block_index(const Work<T>& work, int world, int row) {
  return (long long)world * work.blocks + work.block_of_row[row];
}

// Whether a mask by world leaves this one out.
template <class T>
__device__ __forceinline__ bool skips_world(const Work<T>& work, int world) {
  return work.where && !work.by_block && !work.where[world];
}

template <class T>
__device__ __forceinline__ bool is_chosen(const Work<T>& work, int world, int row) {
  return !work.where || work.where[work.by_block ? block_index(work, world, row) : world];
}

// A minimum, a maximum, a union and a count are the same whichever thread gets there first.
template <class T>
__device__ __forceinline__ void report_findings(const Work<T>& work, int world, int block,
                                                int findings) {
  atomicMin(work.lowest + world, ALTERED);
  atomicOr(work.findings + (long long)world * work.blocks + block, findings << NEWS_SHIFT);
}

template <class T>
__device__ __forceinline__ void report_failure(const Work<T>& work, int world, int row,
                                               int findings) {
  report_findings(work, world, work.block_of_row[row], findings);
  atomicMin(work.lowest + world, work.rank[row]);
  atomicMax(work.news + 2 * block_index(work, world, row), work.n - work.rank[row]);
}

template <class T>
__device__ __forceinline__ bool passes(T pivot, T diagonal, const Rule<T>& rule) {
  T size = rule.has_signs ? fabs(pivot) : pivot;
  return size > fma(fabs(diagonal), rule.relative, rule.absolute) && size <= rule.largest;
}

// What a rule that floors makes of any pivot; NaN if its row fails.
template <class T>
__device__ __forceinline__ T floored_pivot(T pivot, T diagonal, const Rule<T>& rule) {
  T size = fmax(pivot, rule.relative * diagonal);
  return isfinite(pivot) && size >= rule.absolute && size <= rule.largest ? size : Limits<T>::nan();
}

// The same for a rule with signs, and a pivot that does not pass.
template <class T>
__device__ __forceinline__ T substituted_pivot(T pivot, const Rule<T>& rule) {
  bool is_replaced = rule.substitute && fabs(pivot) <= rule.largest;
  return is_replaced ? copysign(rule.substitute, pivot) : Limits<T>::nan();
}

// Whether the rest of this pivot's column is multiplied by 0.
template <class T>
__device__ __forceinline__ bool drops_column(T pivot, const Rule<T>& rule) {
  return rule.floors && pivot <= 0;
}

// The pivot to use, or NaN if its row fails. Only its owner calls this, since it reports.
template <class T>
__device__ __forceinline__ T perturb_pivot(const Work<T>& work, int world, const int& row, T pivot,
                                           T diagonal) {
  if (passes(pivot, diagonal, work.rule)) return pivot;
  T used = work.rule.floors ? floored_pivot(pivot, diagonal, work.rule)
                            : substituted_pivot(pivot, work.rule);
  if (isnan(used)) {
    int small = work.rule.has_signs ? SINGULAR_PIVOT : BAD_PIVOT;
    int lost = work.rule.substitute ? SINGULAR_PIVOT : LOST_PIVOT;
    report_failure(work, world, row, fabs(pivot) <= work.rule.largest ? small : lost);
  } else if (used != pivot) {
    report_findings(work, world, work.block_of_row[row], work.rule.floors ? FLOORED : 0);
    atomicAdd(work.news + 2 * block_index(work, world, row) + 1, 1);
  }
  return used;
}

// The larger of `largest` and |value|, where NaN is the largest of all.
template <class T>
__device__ __forceinline__ T peak(T largest, T value) {
  return fabs(value) > largest || isnan(value) ? fabs(value) : largest;
}

// What a solve shows of some of a block's rows. See `Evidence`.
struct Evidence {
  double norm = 0, energy = 0, solved = 0, given = 0;

  __device__ __forceinline__ void add(const Evidence& other) {
    norm += other.norm, energy += other.energy;
    solved = peak(solved, other.solved), given = peak(given, other.given);
  }
  __device__ __forceinline__ void add_row(double diagonal, double x, double b) {
    add({diagonal * x * x, x * b, x, b});
  }
  // Add up `lanes` adjacent lanes, a power of two, for all of them. The whole warp calls it.
  __device__ __forceinline__ void add_lanes(int lanes) {
#pragma unroll 1
    for (int flip = lanes / 2; flip; flip /= 2)
      add({__shfl_xor_sync(ALL_LANES, norm, flip), __shfl_xor_sync(ALL_LANES, energy, flip),
           __shfl_xor_sync(ALL_LANES, solved, flip), __shfl_xor_sync(ALL_LANES, given, flip)});
  }
};

// Report what the whole of this row's block shows. Subnormal numbers show nothing.
template <class T>
__device__ __forceinline__ void judge_block(const Work<T>& work, int world, const int& row,
                                            const Evidence& sums) {
  double noise = Limits<T>::tiny * (sums.solved + sums.given) + Limits<double>::tiny;
  int findings = !isfinite(sums.solved) ? (isnan(sums.given) ? GIVEN_NAN : OVERFLOW)
                 : work.rcond * sums.norm - sums.energy > noise ? GROWTH : 0;
  if (findings) report_findings(work, world, work.block_of_row[row], findings);
}
