// The products of a multigrid cycle.
#include "levels.cuh"

struct Sum {
  double scale;
  const double* first;  // or null
  double first_scale;
  const double* second;  // or null
  double second_scale;
};

// A team owns an entry of y, and its lanes take turns over the row's blocks. Adjacent teams read the
// adjacent rows of one block. M has `rows` block rows, and x has `across` rows.
template <class Stored>
__global__ void combine(Blocks<Stored> M, int rows, int across, const double* weights, Sum terms,
                        int lane_bits, Matvec<double> matvec) {
  if (all_gates_shut(matvec)) return;
  Team team(lane_bits);
  long long stride = matvec.columns, outputs = matvec.worlds * stride * rows * M.height;
  long long area = M.height * M.width, step = grid_threads() >> lane_bits;
  for (long long position = grid_thread() >> lane_bits; position < outputs; position += step) {
    Place at = find_place(position, rows * M.height, matvec.columns);
    if (gate_of(matvec, at.world, at.column) == 0) continue;
    int i = at.row / M.height;
    const Stored* row = M.values + at.world * M.start[rows] * area + at.row % M.height;
    const double* x = matvec.x + at.world * across * stride + at.column;
    double total = 0;
    for (int e = M.start[i] + team.lane; e < M.start[i + 1]; e += team.lanes) {
      const double* node = x + M.columns[e] * stride * M.width;
      for (int c = 0; c < M.width; c++) {
        total = fma(double(row[e * area + c * M.height]), node[c * stride], total);
      }
    }
    total = team.sum(total) * (weights ? terms.scale * weights[at.world] : terms.scale);
    if (team.lane) continue;
    if (terms.first) total = fma(terms.first_scale, terms.first[position], total);
    if (terms.second) total = fma(terms.second_scale, terms.second[position], total);
    matvec.y[position] = total;
  }
}

// A thread for each entry of y. With weights, the blocks are transposed.
template <class From, class To>
__global__ void transform(const double* inverse, int nodes, int size, const double* weights,
                          const From* x, To* y, int worlds, int columns, const double* gate) {
  long long position = grid_thread(), stride = columns;
  Place at = find_place(position, nodes * size, columns);
  if (at.world >= worlds || (gate && gate[at.world * columns + at.column] == 0)) return;
  int r = at.row % size;
  const double* block = inverse + (at.world * nodes + at.row / size) * size * size;
  double total = 0;
  for (int c = 0; c < size; c++) {
    double entry = weights ? block[c * size + r] : block[r * size + c];
    total = fma(entry, widen(x[position + (c - r) * stride]), total);
  }
  y[position] = narrow<To>(weights ? weights[at.world] * total : total);
}
