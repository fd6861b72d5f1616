// The nearest positive semidefinite matrix to each element's, by the steps of the CPU's
// projection.py. A team owns an element. Its lanes take rows in turn, or columns of eigenvectors.
#include "../runtime/matvec.cuh"
#include "../runtime/team.cuh"

// As in protocols/assembly.py, which gives the reasons.
constexpr int SEMIDEFINITE_EPSILONS = 4;
constexpr int SWEEPS_PER_ROW = 30;

extern __shared__ __align__(16) unsigned char dynamic_shared[];

// A team's workspace, of `m · (stride + 4)` numbers.
template <class T>
struct Work {
  int m;
  int stride;  // odd, so that a walk down a column is free of bank conflicts
  T* Z;        // the element; its factor or its reflectors; and then an eigenvector in each row
  T* d;        // the diagonal of the tridiagonal form
  T* e;        // e[i] couples the rows i − 1 and i
  T* c;        // the reflector of row i is I − c[i] u uᵀ; later, the cosines of a sweep
  T* s;        // a reflection's q; later, the sines

  __device__ __forceinline__ Work(T* numbers, int m)
      : m(m), stride(m | 1), Z(numbers), d(row(m)), e(d + m), c(e + m), s(c + m) {}

  __device__ __forceinline__ T* row(int i) const { return Z + (long long)i * stride; }
};

// An entry of (A + Aᵀ) / 2. It keeps equal mirrors, and cannot overflow.
template <class T>
__device__ __forceinline__ double symmetric_entry(const T* A, int m, int cell) {
  int mirror = cell % m * m + cell / m;
  double lower = widen(A[max(cell, mirror)]), upper = widen(A[min(cell, mirror)]);
  return lower == upper ? lower : 0.5 * lower + 0.5 * upper;
}

// That of the largest entry, which is 1024 if any is not finite.
template <class T>
__device__ __forceinline__ int largest_exponent(const Team& team, const T* A, int m) {
  int exponent = -1022;
  for (int cell = team.lane; cell < m * m; cell += team.lanes) {
    exponent = max(exponent, exponent_of(symmetric_entry(A, m, cell)));
  }
  return team.highest(exponent);
}

template <class T>
__device__ __forceinline__ void load_scaled(const Team& team, const T* A, double scale,
                                            const Work<T>& work) {
  int m = work.m;
  team.sync();
  for (int cell = team.lane; cell < m * m; cell += team.lanes) {
    work.row(cell / m)[cell % m] = narrow<T>(symmetric_entry(A, m, cell) * scale);
  }
}

// Whether Z has a Cholesky factor, once it is shifted by what rounding may have taken from it.
template <class T>
__device__ __forceinline__ bool is_semidefinite(const Team& team, const Work<T>& work) {
  T shift = SEMIDEFINITE_EPSILONS * sqrt(T(work.m)) * Limits<T>::epsilon;
  for (int k = 0; k < work.m; k++) {
    team.sync();
    T pivot = work.row(k)[k] + shift;
    if (!(pivot > 0)) return false;
    for (int i = k + 1 + team.lane; i < work.m; i += team.lanes) {
      T *row = work.row(i), multiple = row[k] / pivot;
      for (int j = k + 1; j <= i; j++) row[j] -= multiple * work.row(j)[k];
    }
  }
  return true;
}

// B ← H B H = B − u qᵀ − q uᵀ, for row i's reflector H and the square B above it.
template <class T>
__device__ __forceinline__ void reflect_both_sides(const Team& team, const Work<T>& work, int i,
                                                   T tau) {
  T *u = work.row(i), *q = work.s, along = 0;
  for (int r = team.lane; r < i; r += team.lanes) {
    T total = 0;
    for (int j = 0; j < i; j++) total += work.row(r)[j] * u[j];
    q[r] = total;
    along += total * u[r];
  }
  along = team.sum(along) * tau / 2;
  for (int r = team.lane; r < i; r += team.lanes) q[r] = (q[r] - along * u[r]) * tau;
  team.sync();
  for (int r = team.lane; r < i; r += team.lanes) {
    T *row = work.row(r), own = u[r], other = q[r];
    for (int j = 0; j < i; j++) row[j] -= own * q[j] + other * u[j];
  }
}

// Reduces Z to d and e, from its last row up. Row i keeps its reflector's u.
template <class T>
__device__ __forceinline__ void tridiagonalize(const Team& team, const Work<T>& work) {
  constexpr T negligible = Limits<T>::epsilon * Limits<T>::epsilon / 16;
  for (int i = work.m - 1; i >= 0; i--) {
    team.sync();
    T *u = work.row(i), head = i ? u[i - 1] : T(0), tail = 0;
    for (int j = team.lane; j < i - 1; j += team.lanes) tail += u[j] * u[j];
    tail = team.sum(tail);
    bool reflects = tail > negligible;
    T norm = sqrt(tail + head * head), image = head > 0 ? -norm : norm;
    T tau = reflects ? 1 / (norm * (norm + fabs(head))) : T(0);
    team.sync();
    if (team.lane == 0) {
      work.d[i] = u[i];
      work.e[i] = reflects ? image : head;
      work.c[i] = tau;
      if (reflects) u[i - 1] = head - image;
    }
    team.sync();
    if (reflects) reflect_both_sides(team, work, i, tau);
  }
}

// Z ← H₁ H₂ ⋯, in place: the product grows by a row and a column as each u is used up.
template <class T>
__device__ __forceinline__ void multiply_reflectors(const Team& team, const Work<T>& work) {
  for (int i = 0; i < work.m; i++) {
    T* u = work.row(i);
    for (int r = team.lane; r < i; r += team.lanes) {
      T *row = work.row(r), along = 0;
      for (int j = 0; j < i; j++) along += row[j] * u[j];
      along *= work.c[i];
      for (int j = 0; j < i; j++) row[j] -= along * u[j];
      row[i] = 0;
    }
    team.sync();
    for (int j = team.lane; j <= i; j += team.lanes) u[j] = j == i ? T(1) : T(0);
    team.sync();
  }
}

// A QL step on the coupled rows `top` to `bottom`, with Wilkinson's shift. It keeps its rotations.
template <class T>
__device__ __forceinline__ void sweep(const Work<T>& work, int top, int bottom) {
  T *d = work.d, *e = work.e;
  T gap = (d[top + 1] - d[top]) / 2, square = e[top + 1] * e[top + 1];
  T root = sqrt(square + gap * gap), shift = d[top] - square / (gap > 0 ? gap + root : gap - root);
  T c = 1, s = 0, p = d[bottom] - shift;
  for (int i = bottom; i > top; i--) {
    T coupling = e[i], above = d[i - 1] - shift, g = c * coupling, h = c * p;
    T r = sqrt(coupling * coupling + p * p), inverse = 1 / r;
    if (i < bottom) e[i + 1] = s * r;
    work.c[i] = c = p * inverse;
    work.s[i] = s = coupling * inverse;
    p = c * above - s * g;
    d[i] = h + s * (c * g + s * above) + shift;
  }
  d[top] = c * p + shift;
  e[top + 1] = s * p;
}

// Leaves the eigenvalues in d, and says whether they converged. One lane finds the rotations of a
// sweep, and then each applies them all to its own columns.
template <class T>
__device__ __forceinline__ bool diagonalize(const Team& team, const Work<T>& work) {
  int m = work.m, top = 0;
  T norm = 0;
  for (int i = team.lane; i < m; i += team.lanes) {
    norm = max(norm, fabs(work.d[i]) + fabs(work.e[i]) + (i + 1 < m ? fabs(work.e[i + 1]) : T(0)));
  }
  T negligible = team.highest(norm) * Limits<T>::epsilon;
  for (int turn = 0; turn < SWEEPS_PER_ROW * m; turn++) {
    while (top + 1 < m && !(fabs(work.e[top + 1]) > negligible)) top++;
    if (top + 1 == m) return true;
    int bottom = top + 1;
    while (bottom + 1 < m && fabs(work.e[bottom + 1]) > negligible) bottom++;
    team.sync();
    if (team.lane == 0) sweep(work, top, bottom);
    team.sync();
    for (int j = team.lane; j < m; j += team.lanes) {
      T y = work.row(bottom)[j];
      for (int i = bottom; i > top; i--) {
        T x = work.row(i - 1)[j], c = work.c[i], s = work.s[i];
        work.row(i)[j] = c * y + s * x;
        y = c * x - s * y;
      }
      work.row(top)[j] = y;
    }
  }
  return false;
}

// out ← scale · Zᵀ max(d, 0) Z. An entry and its mirror have the same terms.
template <class T>
__device__ __forceinline__ void rebuild(const Team& team, const Work<T>& work, double scale,
                                        T* out) {
  int m = work.m;
  team.sync();
  for (int cell = team.lane; cell < m * m; cell += team.lanes) {
    int i = cell / m, j = cell % m;
    T total = 0;
    for (int k = 0; k < m; k++) {
      if (work.d[k] > 0) total = fma(work.d[k], work.row(k)[i] * work.row(k)[j], total);
    }
    out[cell] = narrow<T>(widen(total) * scale);
  }
}

template <class T>
__device__ __forceinline__ void project_element(const Team& team, const T* A, const Work<T>& work,
                                                T* out) {
  int m = work.m, exponent = largest_exponent(team, A, m);
  bool valid = exponent < 1024;
  if (valid) {
    exponent = min(exponent, 1022);
    load_scaled(team, A, power_of_two(-exponent), work);
    if (!is_semidefinite(team, work)) {
      load_scaled(team, A, power_of_two(-exponent), work);
      tridiagonalize(team, work);
      multiply_reflectors(team, work);
      valid = diagonalize(team, work);
      if (valid) return rebuild(team, work, power_of_two(exponent), out);
    }
  }
  for (int cell = team.lane; cell < m * m; cell += team.lanes) {
    out[cell] = valid ? narrow<T>(symmetric_entry(A, m, cell)) : Limits<T>::nan();
  }
}

// The teams take the `count` elements in turn. Their workspaces are in shared memory, or else in
// `scratch`.
template <class T>
__global__ void project_elements(const T* elements, long long count, int m, int lane_bits,
                                 T* scratch, T* out) {
  Team team(lane_bits);
  long long first = grid_thread() >> lane_bits, length = (long long)m * ((m | 1) + 4);
  long long teams = (long long)gridDim.x * blockDim.x >> lane_bits;
  T* shared = reinterpret_cast<T*>(dynamic_shared) + (threadIdx.x >> lane_bits) * length;
  Work<T> work(scratch ? scratch + first * length : shared, m);
  for (long long k = first; k < count; k += teams) {
    project_element(team, elements + k * m * m, work, out + k * m * m);
  }
}
