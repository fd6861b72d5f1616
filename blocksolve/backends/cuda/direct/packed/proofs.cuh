// What the LU packs share: their scaling, the proof that they are stable, and a solve's verdict.
//
// A block's storage ends with R, then C, then a number that is 1 if the block is in doubt. See
// `Backend.squares`.
#pragma once
#include "packs.cuh"

constexpr int PROVEN_GROWTH = 16;  // as in protocols/direct.py

// A scaled pivot under this may be a rounded zero.
template <class T>
__device__ __forceinline__ T faint_pivot() {
  return sqrt(Limits<T>::epsilon * sqrt(Limits<T>::epsilon));
}

struct Proofs {
  bool* doubts;  // (worlds, blocks), or null
};

// The end of one block's storage.
template <class T>
struct Proof {
  Strided<T> R, C;
  T* doubt;

  // The scales of b, and of x.
  __device__ __forceinline__ Strided<T> before(int operation) const {
    return {operation == TRANSPOSED ? C.first : R.first, R.stride};
  }
  __device__ __forceinline__ Strided<T> after(int operation) const {
    return {operation == TRANSPOSED ? R.first : C.first, R.stride};
  }
};

template <class T>
__device__ __forceinline__ Proof<T> proof_of(const Pack& pack, Strided<T> stored) {
  int last = pack.length - 1;
  return {{&stored[last - 2 * pack.size], stored.stride},
          {&stored[last - pack.size], stored.stride},
          &stored[last]};
}

// The power of two that brings a magnitude to [1, 2), or as near as a normal number can.
__device__ __forceinline__ float unit_scale(float size) {
  return __int_as_float((254 - min(__float_as_int(size) >> 23 & 255, 253)) << 23);
}

__device__ __forceinline__ double unit_scale(double size) {
  return __longlong_as_double((2046 - min(__double_as_longlong(size) >> 52 & 2047, 2045LL)) << 52);
}

// A row's scale, from its `peak`. One that is not finite fails the block's first row.
template <class T>
__device__ __forceinline__ T row_scale(T largest, const Block& block, const Work<T>& work) {
  if (!isfinite(largest)) report_failure(work, block.world, block.rows[0], BAD_ENTRY);
  return unit_scale(largest);
}

template <class T>
__device__ __forceinline__ void record_doubt(bool doubted, const Proof<T>& proof, Proofs proofs,
                                             const Block& block, const Work<T>& work) {
  *proof.doubt = doubted;
  if (proofs.doubts) proofs.doubts[block_index(work, block.world, block.rows[0])] = doubted;
}

// Judge a solve by the peaks of its scaled b and its scaled solution, and by whether x is finite.
template <class T>
__device__ __forceinline__ void judge_solve(T given, T scaled, bool is_finite, const Block& block,
                                            const Work<T>& work) {
  int findings = !is_finite ? (isnan(given) ? GIVEN_NAN : OVERFLOW)
                 : work.rcond * scaled > given ? GROWTH : 0;
  if (findings) report_findings(work, block.world, work.block_of_row[block.rows[0]], findings);
}

// Fill a pack's rows of a profile. Pivot j's reciprocal is stored at top(j).
template <class T, class Top>
__device__ __forceinline__ void profile_scaled(const Groups& groups, const Pack& pack,
                                               const T* storage, int n, const Profile<T>& out,
                                               Top top) {
  for_each_row(groups, pack, [&](const Block& block, int j) {
    Strided<const T> stored{storage + block.storage_start, 1};
    Proof<const T> proof = proof_of(pack, stored);
    BlockProfile<T> own = profile_of(out, block, n);
    T row = own.diagonal[j] = 1 / proof.R[j], column = own.weights[j] = 1 / proof.C[j];
    own.pivots[j] = row / stored[top(j)] * column;
  });
}
