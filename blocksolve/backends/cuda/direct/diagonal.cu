// Rows that are coupled to nothing. Their factor is (worlds, count) reciprocals, a thread each.
#include "work.cuh"

struct Diagonals {
  const int* rows;
  const int* slots;
};

// A thread owns one row of one world: its reciprocal, and its x in every column.
template <class T>
__global__ void run_diagonal(Diagonals tables, int count, T* storage, Work<T> work) {
  long long position = grid_thread();
  if (position >= (long long)work.worlds * count) return;
  int world = position / count, i = position % count, row = tables.rows[i];
  if (!is_chosen(work, world, row)) return;
  T inverse;
  if (work.values) {
    T pivot = work.values[(long long)world * work.slots + tables.slots[i]];
    storage[position] = inverse = 1 / perturb_pivot(work, world, row, pivot, pivot);
  } else {
    inverse = storage[position];
  }
  if (work.operation >= LOWER_HALF) inverse = sqrt(inverse);
  long long first = vector_index(work, world, row, 0);
  int findings = 0;  // a lone row has no growth, so only what is not finite counts
  for (int c = 0; c < work.columns; c++) {
    T given = work.b[first + c], solved = work.x[first + c] = given * inverse;
    findings |= isnan(given) ? GIVEN_NAN : isfinite(solved) ? 0 : OVERFLOW;
  }
  if (findings && work.rcond) report_findings(work, world, work.block_of_row[row], findings);
}

// A thread owns one row of one world in each array of the profile.
template <class T>
__global__ void profile_diagonal(Diagonals tables, int count, const T* storage, int worlds, int n,
                                 Profile<T> out) {
  long long position = grid_thread();
  if (position >= (long long)worlds * count) return;
  long long place = position / count * n + tables.rows[position % count];
  out.diagonal[place] = out.pivots[place] = 1 / storage[position];
  out.weights[place] = 1;
}
