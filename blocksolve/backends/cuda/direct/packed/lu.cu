// Dense LU with partial pivoting: P R A C = L D⁻¹ U, where L and U both have D as their diagonal.
//
// The square holds the reciprocals of D, with L below and U above, so a transposed solve only swaps
// its strides. Column n has the row that was exchanged with each. proofs.cuh has what follows.
#include "proofs.cuh"
#include "squares.cuh"

// The rest of the square is read and written once for this many columns, whose multiples a thread
// keeps in registers.
constexpr int LU_PANEL = 8;

// A thread owns some rows' scales, and then some columns with theirs.
template <class T>
__device__ __forceinline__ void equilibrate(const WideTeam& team, Square<T> A, Proof<T> proof,
                                            const Block& block, const Work<T>& work) {
  for (int i = team.index; i < A.n; i += team.count) {
    T largest = 0;
    for (int j = 0; j < A.n; j++) largest = peak(largest, A(i, j));
    proof.R[i] = row_scale(largest, block, work);
  }
  team.barrier();
  for (int j = team.index; j < A.n; j += team.count) {
    T largest = 0;
    for (int i = 0; i < A.n; i++) largest = fmax(largest, fabs(A(i, j) * proof.R[i]));
    T scale = proof.C[j] = unit_scale(largest);
    for (int i = 0; i < A.n; i++) A(i, j) = A(i, j) * proof.R[i] * scale;
  }
  team.barrier();
}

// Bring up column k's pivot, and update the columns before `stop`. Return the pivot's magnitude.
template <class T>
__device__ __forceinline__ T eliminate(const WideTeam& team, Square<T> A, int k, int stop,
                                       const Block& block, const Work<T>& work) {
  Largest<T> pivot = find_largest<T>(team, k, A.n, [&](int i) { return A(i, k); });
  team.barrier();
  for (int j = team.index; j < A.n; j += team.count) {
    if (pivot.row != k) exchange(A(k, j), A(pivot.row, j));
    if (j != k) continue;
    A(k, k) = 1 / perturb_pivot(work, block.world, block.rows[k], A(k, k), A(k, k));
    A(k, A.n) = pivot.row;
  }
  team.barrier();
  for (int i = k + 1 + team.index; i < A.n; i += team.count) {
    T multiple = -A(i, k) * A(k, k);
    for (int j = k + 1; j < stop; j++) A(i, j) = fma(multiple, A(k, j), A(i, j));
  }
  team.barrier();
  return pivot.size;
}

// Apply a whole panel to the columns after it. A thread owns a column of the panel's rows of U.
// Then lanes take the rows below, and warps their columns.
template <class T>
__device__ __forceinline__ void apply_panel(const WideTeam& team, Square<T> A, int first) {
  int stop = first + LU_PANEL;
  for (int j = stop + team.index; j < A.n; j += team.count) {
#pragma unroll 1
    for (int k = first; k < stop; k++)
      for (int i = k + 1; i < stop; i++) A(i, j) = fma(-A(i, k) * A(k, k), A(k, j), A(i, j));
  }
  team.barrier();
  for (int i = stop + team.lane; i < A.n; i += team.lanes) {
    T multiples[LU_PANEL];
#pragma unroll
    for (int k = 0; k < LU_PANEL; k++) multiples[k] = -A(i, first + k) * A(first + k, first + k);
    for (int j = stop + team.warp(); j < A.n; j += team.warps()) {
      T entry = A(i, j);
#pragma unroll
      for (int k = 0; k < LU_PANEL; k++) entry = fma(multiples[k], A(first + k, j), entry);
      A(i, j) = entry;
    }
  }
  team.barrier();
}

// Return whether the factor is in doubt. A pivot that fails makes all later ones NaN.
template <class T>
__device__ __forceinline__ bool factor(const WideTeam& team, Square<T> A, const Block& block,
                                       const Work<T>& work) {
  T growth = 0;
  for (int first = 0; first < A.n; first += LU_PANEL) {
    int stop = min(first + LU_PANEL, A.n);
    for (int k = first; k < stop; k++)
      growth = fmax(growth, eliminate(team, A, k, stop, block, work));
    if (stop < A.n) apply_panel(team, A, first);
  }
  bool is_faint = false;
  for (int i = team.index; i < A.n; i += team.count) {
    is_faint |= fabs(A(i, i)) * faint_pivot<T>() > 1;
    for (int j = i + 1; j < A.n; j++) growth = fmax(growth, fabs(A(i, j)));
  }
  bool doubted = is_faint || growth > max(PROVEN_GROWTH, 2 * A.n);
  return team.any(doubted) && !isnan(A(A.n - 1, A.n - 1));
}

// In place, between barriers. The first thread makes the exchanges.
template <class T, class Vector>
__device__ __forceinline__ void substitute(const WideTeam& team, Square<T> A, bool transposed,
                                           Vector x) {
  const T* partner = &A(0, A.n);
  if (transposed) exchange(A.down, A.across);
  for (int k = 0; !transposed && !team.index && k < A.n; k++) exchange(x[k], x[int(partner[k])]);
  team.barrier();
  for (int k = 0; k < A.n - 1; k++) {
    T known = x[k] * A(k, k);
    for (int i = k + 1 + team.index; i < A.n; i += team.count) x[i] = fma(-A(i, k), known, x[i]);
    team.barrier();
  }
  for (int k = A.n - 1; k > 0; k--) {
    T known = x[k] * A(k, k);
    for (int i = team.index; i < k; i += team.count) x[i] = fma(-A(i, k), known, x[i]);
    team.barrier();
  }
  for (int i = team.index; i < A.n; i += team.count) x[i] *= A(i, i);
  team.barrier();
  for (int k = A.n - 1; transposed && !team.index && k >= 0; k--)
    exchange(x[k], x[int(partner[k])]);
  team.barrier();
}

// The `peak` of entry(i) for i < n, in the first warp of a judged solve. It ends with a barrier.
template <class T, class Entry>
__device__ __forceinline__ T find_peak(const WideTeam& team, int n, const Work<T>& work,
                                       Entry entry) {
  T largest = 0;
  if (!work.rcond) return largest;
  for (int i = team.lane; !team.warp() && i < n; i += team.lanes) largest = peak(largest, entry(i));
  for (int flip = team.lanes / 2; flip; flip /= 2)
    largest = peak(largest, __shfl_xor_sync(team.mask, largest, flip));
  team.barrier();
  return largest;
}

template <class T, class Vector>
__device__ __forceinline__ void solve(const WideTeam& team, Square<T> A, Proof<T> proof, Vector x,
                                      int column, const Block& block, const Work<T>& work) {
  auto b = column_of(work.b, work, block, column);
  auto out = column_of(work.x, work, block, column);
  if (work.rcond && *proof.doubt) {
    for (int i = team.index; i < A.n; i += team.count) out[i] = b[i];
    return;
  }
  Strided<T> before = proof.before(work.operation), after = proof.after(work.operation);
  for (int i = team.index; i < A.n; i += team.count) x[i] = b[i] * before[i];
  team.barrier();
  T given = find_peak(team, A.n, work, [&](int i) { return x[i]; });
  substitute(team, A, work.operation == TRANSPOSED, x);
  T scaled = find_peak(team, A.n, work, [&](int i) { return x[i]; });
  bool is_lost = false;
  for (int i = team.index; i < A.n; i += team.count) is_lost |= !isfinite(out[i] = x[i] * after[i]);
  if (!work.rcond) return;
  is_lost = team.any(is_lost);
  if (!team.index) judge_solve(given, scaled, !is_lost, block, work);
}

// A pack has a block for each team, which owns its factor in `storage`, its doubt, and its rows of
// x. If they are STAGED, shared memory holds each team's factor and then one column of x.
template <class T, bool STAGED>
__global__ void __launch_bounds__(SQUARE_THREADS, 1)
run_lu(Groups groups, Proofs proofs, Packs packs, T* storage, Work<T> work) {
  Pack pack = find_pack(groups, packs, work.worlds);
  auto factor_one = [&](const WideTeam& team, const Block& block, Square<T> A) {
    Proof<T> proof = proof_of<T>(pack, {A.first, 1});
    equilibrate(team, A, proof, block, work);
    bool doubted = factor(team, A, block, work);
    if (!team.index) record_doubt(doubted, proof, proofs, block, work);
    team.barrier();
  };
  auto solve_one = [&](const WideTeam& team, const Block& block, Square<T> A, auto x, int column) {
    solve(team, A, proof_of<T>(pack, {A.first, 1}), x, column, block, work);
  };
  run_square<STAGED>(groups, pack, storage, work, factor_one, solve_one);
}

// A thread owns a row in each array of the profile.
template <class T>
__global__ void __launch_bounds__(SQUARE_THREADS)
profile_lu(Groups groups, Proofs proofs, Packs packs, const T* storage, int worlds, int n,
           Profile<T> out) {
  Pack pack = find_pack(groups, packs, worlds);
  profile_scaled(groups, pack, storage, n, out, [&](int j) { return j * (pack.size | 1) + j; });
}
