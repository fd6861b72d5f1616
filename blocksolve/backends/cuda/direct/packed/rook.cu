// Dense L D Lᵀ with rook pivoting. See `Backend.symmetric_squares`.
//
// A column of the lower triangle holds the reciprocal of its pivot, and then L D. To get a pivot,
// two rows and columns are exchanged, and two more may be rotated. Earlier columns stay as they
// are, and a solve repeats these moves on its way.
#include "squares.cuh"

// As in protocols/direct.py, which gives the reasons.
constexpr double DOMINANT_SHARE = 0.64;
constexpr int NULL_EPSILONS = 32;
constexpr int NULL_EPSILONS_PER_ROW = 4;

// The columns after the square. Row k's partners come after it, so 0 stands for none.
enum Move { EXCHANGED, ROTATED, COSINE, SINE };

template <class T>
__device__ __forceinline__ T& move_of(Square<T> A, int k, Move which) {
  return A(k, A.n + which);
}

template <class T>
__device__ __forceinline__ T& mirrored(Square<T> A, int i, int j) {
  return A(max(i, j), min(i, j));
}

// The rows of a 2×2 pivot, or twice that of an ordinary one.
struct Pivot {
  int first, second;
};

// Walk from column to column, each time to its largest entry, until that entry stops growing.
template <class T>
__device__ __forceinline__ Pivot find_pivot(const Team& team, Square<T> A, int k) {
  Pivot pivot{k, k};
  for (T size = -1;;) {
    int j = pivot.second;
    auto beside = [&](int i) { return i == j ? T(0) : mirrored(A, i, j); };
    Largest<T> largest = find_largest<T>(team, k, A.n, beside);
    if (!(fabs(A(j, j)) < T(DOMINANT_SHARE) * largest.size)) return {j, j};
    if (!(largest.size > size)) return pivot;
    pivot = {j, largest.row}, size = largest.size;
  }
}

struct Rotation {
  double c, s;

  template <class T>
  __device__ __forceinline__ void apply(T& u, T& v) const {
    double first = c * u - s * v, second = s * u + c * v;
    u = first, v = second;
  }
};

// Jacobi's rotation of [[a, b], [b, d]] with b ≠ 0. The eigenvalues replace a and d, larger first.
__device__ __forceinline__ Rotation diagonalize(double& a, double b, double& d) {
  double half_cotangent = (d - a) / (2 * b);
  double t = copysign(1 / (fabs(half_cotangent) + hypot(half_cotangent, 1.0)), half_cotangent);
  double c = rsqrt(1 + t * t);
  a -= t * b, d += t * b;
  if (fabs(a) >= fabs(d)) return {c, t * c};
  exchange(a, d);
  return {t * c, -c};
}

// Rotate row and column k with row and column j. The first thread owns the 2×2 pivot.
template <class T>
__device__ __forceinline__ void rotate(const WideTeam& team, Square<T> A, int k, int j) {
  double first = A(k, k), second = A(j, j);
  Rotation rotation = diagonalize(first, A(j, k), second);
  team.barrier();
  for (int i = k + 1 + team.index; i < A.n; i += team.count)
    if (i != j) rotation.apply(A(i, k), mirrored(A, i, j));
  if (!team.index) {
    A(k, k) = first, A(j, j) = second, A(j, k) = 0;
    move_of(A, k, ROTATED) = j;
    move_of(A, k, COSINE) = rotation.c, move_of(A, k, SINE) = rotation.s;
  }
  team.barrier();
}

// A search that keeps row k's own pivot has read no other column, and needs no barrier.
template <class T>
__device__ __forceinline__ void bring_pivot(const WideTeam& team, Square<T> A, int k) {
  auto [first, second] = find_pivot(team, A, k);
  if (first != k) {
    team.barrier();
    for (int i = k + 1 + team.index; i < A.n; i += team.count)
      exchange(A(i == first ? k : i, k), mirrored(A, i, first));
    if (!team.index) move_of(A, k, EXCHANGED) = first;
    team.barrier();
  }
  if (second != first) rotate(team, A, k, second == k ? first : second);
}

// Lanes take the rows of an update, and warps its columns. Pivots stay as they are until the end,
// when a thread owns each.
template <class T>
__device__ __forceinline__ void factor(const WideTeam& team, Square<T> A, const Block& block,
                                       const Work<T>& work) {
  T null = max(NULL_EPSILONS, NULL_EPSILONS_PER_ROW * A.n) * Limits<T>::epsilon;
  auto serves = [&](T pivot) {
    return fabs(pivot) > fmin(null, work.rule.absolute) && fabs(pivot) <= work.rule.largest;
  };
  for (int k = 0; k < A.n - 1; k++) {
    bring_pivot(team, A, k);
    T inverse = 1 / (serves(A(k, k)) ? A(k, k) : substituted_pivot(A(k, k), work.rule));
    for (int i = k + 1 + team.lane; i < A.n; i += team.lanes) {
      T multiple = -A(i, k) * inverse;
      for (int j = k + 1 + team.warp(); j <= i; j += team.warps())
        A(i, j) = fma(multiple, A(j, k), A(i, j));
    }
    team.barrier();
  }
  for (int k = team.index; k < A.n; k += team.count) {
    T pivot = A(k, k);
    if (!serves(pivot)) pivot = perturb_pivot(work, block.world, block.rows[k], pivot, pivot);
    A(k, k) = 1 / pivot;
  }
  team.barrier();
}

// Repeat row k's moves on x, or undo them.
template <bool UNDOES, class T, class Vector>
__device__ __forceinline__ void move_row(Square<T> A, int k, Vector x) {
  int exchanged = move_of(A, k, EXCHANGED), rotated = move_of(A, k, ROTATED);
  T c = move_of(A, k, COSINE), s = move_of(A, k, SINE);
  if (exchanged && !UNDOES) exchange(x[k], x[exchanged]);
  if (rotated) Rotation{c, UNDOES ? -s : s}.apply(x[k], x[rotated]);
  if (exchanged && UNDOES) exchange(x[k], x[exchanged]);
}

// For one warp at most, whose first lane makes the moves.
template <class T, class Vector>
__device__ __forceinline__ void solve(const Team& team, Square<T> A, Vector x, int column,
                                      const Block& block, const Work<T>& work) {
  auto b = column_of(work.b, work, block, column);
  auto out = column_of(work.x, work, block, column);
  for (int i = team.lane; i < A.n; i += team.lanes) x[i] = b[i];
  team.sync();
  for (int k = 0; k < A.n - 1; k++) {
    if (!team.lane) move_row<false>(A, k, x);
    team.sync();
    T known = x[k] * A(k, k);
    for (int i = k + 1 + team.lane; i < A.n; i += team.lanes) x[i] = fma(-A(i, k), known, x[i]);
    team.sync();
  }
  for (int k = A.n - 1; k >= 0; k--) {
    T total = 0;
    for (int i = k + 1 + team.lane; i < A.n; i += team.lanes) total = fma(A(i, k), x[i], total);
    total = team.sum(total);
    team.sync();
    if (!team.lane) x[k] = (x[k] - total) * A(k, k), move_row<true>(A, k, x);
    team.sync();
  }
  for (int i = team.lane; i < A.n; i += team.lanes) out[i] = x[i];
}

// A pack has a block for each team, which owns its factor in `storage` and its rows of x. If they
// are STAGED, shared memory holds each team's factor and then one column of x.
template <class T, bool STAGED>
__global__ void __launch_bounds__(SQUARE_THREADS, 1)
run_rook(Groups groups, Packs packs, T* storage, Work<T> work) {
  auto factor_one = [&](const WideTeam& team, const Block& block, Square<T> A) {
    factor(team, A, block, work);
  };
  auto solve_one = [&](const WideTeam& team, const Block& block, Square<T> A, auto x, int column) {
    if (!team.warp()) solve(team, A, x, column, block, work);
  };
  Pack pack = find_pack(groups, packs, work.worlds);
  run_square<STAGED>(groups, pack, storage, work, factor_one, solve_one);
}

// A thread owns a row, and puts its pivot in each array of the profile.
template <class T>
__global__ void __launch_bounds__(SQUARE_THREADS)
profile_rook(Groups groups, Packs packs, const T* storage, int worlds, int n, Profile<T> out) {
  Pack pack = find_pack(groups, packs, worlds);
  for_each_row(groups, pack, [&](const Block& block, int j) {
    BlockProfile<T> own = profile_of(out, block, n);
    T inverse = open_square(storage + block.storage_start, pack.size)(j, j);
    own.diagonal[j] = own.pivots[j] = own.weights[j] = 1 / inverse;
  });
}
