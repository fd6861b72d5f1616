// Gates, for operators whose own kernels can only leave out whole worlds.
#include "../runtime/matvec.cuh"

// A thread owns a world's flag.
__global__ void find_open_worlds(const double* gate, int worlds, int columns, bool* where) {
  long long world = grid_thread();
  if (world >= worlds) return;
  bool is_open = false;
  for (int column = 0; column < columns; column++) is_open |= gate[world * columns + column] != 0;
  where[world] = is_open;
}

// A thread for each entry of y. `x` stands for the matvec's own, and may have the other type.
template <class T, class Given>
__global__ void copy_systems(const Given* x, int n, Matvec<T> matvec) {
  if (all_gates_shut(matvec)) return;
  long long outputs = (long long)matvec.worlds * n * matvec.columns;
  for (long long position = grid_thread(); position < outputs; position += grid_threads()) {
    Place at = find_place(position, n, matvec.columns);
    double gate = gate_of(matvec, at.world, at.column);
    if (gate == 0) continue;
    if (matvec.b) store_residual(matvec, position, gate, widen(x[position]));
    else matvec.y[position] = narrow<T>(widen(x[position]));
  }
}
