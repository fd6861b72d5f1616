// From a level's Â and modes to its prolongator, and to the next level's matrix and modes.
// Threads find their blocks by searching short rows, so they need no maps and no workspace.
#include "levels.cuh"

struct Aggregates {
  const int* of_node;
  const int* start;
  const int* members;
  const double* modes;
  double* relaxed;
  double* triangles;
  double* inverses;
  int width;
};

struct Transfer {
  Blocks<float> prolongator;
  Blocks<float> restrictor;
  const int* place;
  int widest;
};

// Row i's block in the column `wanted`, or -1. P's rows are not sorted.
__device__ __forceinline__ int find_block(const Blocks<float>& P, int i, int wanted) {
  for (int e = P.start[i]; e < P.start[i + 1]; e++) {
    if (P.columns[e] == wanted) return e;
  }
  return -1;
}

// `row` ← the modes in node i's row r, or a step of Jacobi from them if that row is held.
__device__ __forceinline__ void relax_row(const Exact& A, const Aggregates& groups, long long world,
                                          int i, int r, double* row) {
  int size = A.size, count = groups.width;
  const double* blocks = A.values + block_at(A, world, 0) + r * size;
  const double* given = groups.modes + world * A.nodes * size * count;
  double total = 0;
  for (int e = A.start[i]; e < A.start[i + 1] && total < HELD_ROW; e++) {
    for (int c = 0; c < size && A.columns[e] != i; c++) total += fabs(blocks[e * size * size + c]);
  }
  bool held = !(total >= HELD_ROW);
  for (int m = 0; m < count; m++) row[m] = held ? 0.0 : given[((long long)i * size + r) * count + m];
  for (int e = A.start[i]; e < A.start[i + 1] && held; e++) {
    for (int c = 0; c < size && A.columns[e] != i; c++) {
      const double* other = given + ((long long)A.columns[e] * size + c) * count;
      for (int m = 0; m < count; m++) row[m] -= blocks[e * size * size + c] * other[m];
    }
  }
}

// Make R that of a matrix with one more row, which is spoiled.
__device__ __forceinline__ void rotate_in(double* R, double* row, int count) {
  for (int c = 0; c < count; c++) {
    double *top = R + c * count, length = sqrt(top[c] * top[c] + row[c] * row[c]);
    if (row[c] == 0 || length == 0) continue;
    double cosine = top[c] / length, sine = row[c] / length;
    for (int m = c; m < count; m++) {
      double above = top[m];
      top[m] = cosine * above + sine * row[m];
      row[m] = cosine * row[m] - sine * above;
    }
  }
}

// A thread owns an aggregate, and its members' rows of `relaxed`.
__global__ void orthogonalize(Exact A, Aggregates groups, int aggregates) {
  Place job = find_place(grid_thread(), aggregates, 1);
  if (job.world >= A.worlds) return;
  int count = groups.width;
  double row[LARGEST_BLOCK], *R = groups.triangles + grid_thread() * count * count;
  for (int at = 0; at < count * count; at++) R[at] = 0;
  for (int member = groups.start[job.row]; member < groups.start[job.row + 1]; member++) {
    for (int r = 0, i = groups.members[member]; r < A.size; r++) {
      relax_row(A, groups, job.world, i, r, row);
      double* relaxed = groups.relaxed + ((job.world * A.nodes + i) * A.size + r) * count;
      for (int m = 0; m < count; m++) relaxed[m] = row[m];
      rotate_in(R, row, count);
    }
  }
  for (int c = 0; c < count; c++) {
    double square = 0, *own = R + c * count;
    for (int r = 0; r <= c; r++) square += R[r * count + c] * R[r * count + c];
    if (!(own[c] <= DEPENDENT_SHARE * sqrt(square))) continue;
    for (int m = 0; m < count; m++) row[m] = m > c ? own[m] : 0.0, own[m] = 0;
    rotate_in(R, row, count);
  }
  double* inverse = groups.inverses + grid_thread() * count * count;
  for (int r = count - 1; r >= 0; r--) {
    for (int c = 0; c < count; c++) {
      double total = r == c, pivot = R[r * count + r];
      for (int m = r + 1; m < count; m++) total -= R[r * count + m] * inverse[m * count + c];
      inverse[r * count + c] = pivot != 0 ? total / pivot : 0.0;
    }
  }
}

// A thread owns a row of a block of P, and that column of its transpose.
__global__ void smooth(Exact A, Aggregates groups, int aggregates, Transfer transfer,
                       const double* weights) {
  const Blocks<float>& P = transfer.prolongator;
  int size = A.size, count = groups.width, blocks = P.start[A.nodes];
  Place job = find_place(grid_thread(), blocks, size);
  if (job.world >= A.worlds) return;
  int i = row_of(P.start, A.nodes, job.row), r = job.column, aggregate = P.columns[job.row];
  const double* B = groups.relaxed + job.world * A.nodes * size * count;
  bool is_own = aggregate == groups.of_node[i];
  double row[LARGEST_BLOCK], damping = DAMPING * weights[job.world];
  for (int m = 0; m < count; m++) row[m] = is_own ? B[((long long)i * size + r) * count + m] : 0.0;
  for (int e = A.start[i]; e < A.start[i + 1]; e++) {
    long long j = A.columns[e];
    int theirs = groups.of_node[j];
    if (theirs != aggregate && !(is_own && find_block(P, i, theirs) < 0)) continue;
    for (int c = 0; c < size; c++) {
      double entry = damping * A.values[block_at(A, job.world, e) + r * size + c];
      for (int m = 0; m < count; m++) row[m] -= entry * B[(j * size + c) * count + m];
    }
  }
  const double* inverse = groups.inverses + (job.world * aggregates + aggregate) * count * count;
  float* by_column = P.values + (job.world * blocks + job.row) * size * count;
  long long place = job.world * blocks + transfer.place[job.row];
  for (int c = 0; c < count; c++) {
    double total = 0;
    for (int m = 0; m <= c; m++) total = fma(row[m], inverse[m * count + c], total);
    by_column[c * size + r] = transfer.restrictor.values[(place * size + r) * count + c] = total;
  }
}

// A thread owns a column of a coarse block on or left of the diagonal, and that row of its mirror.
__global__ void galerkin(Exact A, Exact coarse, Transfer transfer, const double* weights) {
  const Blocks<float>&P = transfer.prolongator, &R = transfer.restrictor;
  int size = A.size, count = coarse.size;
  Place job = find_place(grid_thread(), coarse.start[coarse.nodes], count);
  if (job.world >= A.worlds) return;
  int mirror = coarse.mirror[job.row], row = coarse.columns[mirror], column = coarse.columns[job.row];
  if (column > row) return;
  long long area = size * count, origin = job.world * P.start[A.nodes] * area;
  double totals[LARGEST_BLOCK] = {};
  for (int entry = R.start[row]; entry < R.start[row + 1]; entry++) {
    double image[LARGEST_BLOCK];  // of Â P, in one node
    for (int r = 0; r < size; r++) image[r] = 0;
    for (int i = R.columns[entry], e = A.start[i]; e < A.start[i + 1]; e++) {
      int found = find_block(P, A.columns[e], column);
      if (found < 0) continue;
      const double* block = A.values + block_at(A, job.world, e);
      for (int c = 0; c < size; c++) {
        double right = P.values[origin + found * area + job.column * size + c];
        for (int r = 0; r < size; r++) image[r] = fma(block[r * size + c], right, image[r]);
      }
    }
    const float* left = R.values + origin + entry * area;
    for (int c = 0; c < size; c++) {
      for (int r = 0; r < count; r++) totals[r] = fma(double(left[c * count + r]), image[c], totals[r]);
    }
  }
  for (int r = 0; r < count; r++) {
    double total = weights[job.world] * totals[r];
    coarse.values[block_at(coarse, job.world, job.row) + r * count + job.column] = total;
    if (column < row) coarse.values[block_at(coarse, job.world, mirror) + job.column * count + r] = total;
  }
}
