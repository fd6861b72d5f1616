// The inverse of one block, by a team. No bit depends on the size of the team.
#pragma once
#include "../runtime/matvec.cuh"
#include "../runtime/team.cuh"

// As in protocols/iterative.py, which gives the reason.
constexpr int SINGULAR_EPSILONS = 4;

// The first row whose entry in column k is largest beside the rest of it that is not eliminated.
template <class T>
__device__ __forceinline__ int choose_pivot(const Team& team, const T* matrix, int size, int k,
                                            const int* shifts) {
  int chosen = k;
  double best = 0;
  for (int i = k + team.lane; i < size; i += team.lanes) {
    double largest = 0;
    for (int j = k; j < size; j++) {
      largest = fmax(largest, ldexp(fabs(double(matrix[i * size + j])), shifts[j]));
    }
    double ratio = ldexp(fabs(double(matrix[i * size + k])), shifts[k]) / largest;
    if (ratio > best) chosen = i, best = ratio;
  }
  return team.lowest(best == team.highest(best) ? chosen : size);
}

// Bring row `chosen` to place k, and clear column k with it. A lane owns columns, and last of all
// rows of column k, which held the multiples until then.
template <class T>
__device__ __forceinline__ void eliminate_column(const Team& team, T* matrix, int size, int k,
                                                 int chosen, T pivot) {
  T *top = matrix + k * size, *other = matrix + chosen * size;
  for (int j = team.lane; j < size; j += team.lanes) {
    T entry = j == k ? T(1) : other[j];
    other[j] = top[j];
    top[j] = entry / pivot;
  }
  team.sync();
  for (int j = team.lane; j < size; j += team.lanes) {
    for (int i = 0; i < size && j != k; i++) {
      if (i != k) matrix[i * size + j] = fma(-matrix[i * size + k], top[j], matrix[i * size + j]);
    }
  }
  team.sync();
  for (int i = team.lane; i < size; i += team.lanes) {
    if (i != k) matrix[i * size + k] *= -top[k];
  }
  team.sync();
}

// Undo the swaps in the rows that a lane owns. Return the last row that cancels too much, or -1.
template <class T>
__device__ __forceinline__ int finish_inverse(const Team& team, const T* block, T* inverse,
                                              int size, const int* swaps) {
  int failed = -1;
  for (int i = team.lane; i < size; i += team.lanes) {
    T* row = inverse + i * size;
    for (int k = size - 1; k >= 0; k--) {
      T entry = row[k];
      row[k] = row[swaps[k]];
      row[swaps[k]] = entry;
    }
    double cancellation = 0;
    for (int j = 0; j < size; j++) cancellation += fabs(row[j] * block[j * size + i]);
    if (!(cancellation < 1 / (SINGULAR_EPSILONS * double(Limits<T>::epsilon)))) failed = i;
  }
  return team.highest(failed);
}

// Gauss-Jordan elimination with scaled partial pivoting. Every lane gets the failed row, or -1.
template <class T>
__device__ __forceinline__ int invert(const Team& team, const T* block, T* inverse, int size,
                                      int* swaps) {
  for (int j = team.lane; j < size; j += team.lanes) {
    double largest = 0;
    for (int i = 0; i < size; i++) {
      inverse[i * size + j] = block[i * size + j];
      largest = fmax(largest, fabs(double(block[i * size + j])));
    }
    // Until its turn, a column's swap holds the exponent that scales it to about 1.
    swaps[j] = max(1023 - int(__double_as_longlong(largest) >> 52), -1022);
  }
  team.sync();
  for (int k = 0; k < size; k++) {
    int chosen = choose_pivot(team, inverse, size, k, swaps);
    T pivot = inverse[chosen * size + k];
    if (!(fabs(pivot) > 0 && isfinite(pivot))) return k;
    team.sync();
    if (team.lane == 0) swaps[k] = chosen;
    team.sync();
    eliminate_column(team, inverse, size, k, chosen, pivot);
  }
  return finish_inverse(team, block, inverse, size, swaps);
}
