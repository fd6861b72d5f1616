// Subtracting updates from a tile: TILE_ROWS of a panel's rows, in all of its columns.
//
// One thread block owns the tile, and takes its *pieces* in the order of the tables. A piece is
// the part of one update that falls in the tile. It is multiplied in the source's numbering, where
// it is dense, with the sums in registers, and is then scattered.
#pragma once

#include "panels.cuh"

constexpr int PIECE_FIELDS = 5;
// Finding a piece takes a chain of loads, so this many are looked up side by side.
constexpr int PIECES_AT_ONCE = 32;
// The loads of more column groups than this would not fit in the registers beside the sums.
constexpr int SCATTER_GROUPS = 3;
constexpr int OPERAND_ROWS = TILE_ROWS + PANEL_COLUMNS;

// The source's rows `begin : begin + rows`, times its twin's `first : first + columns` transposed.
template <class T>
struct Piece {
  Panel<T> source;
  int first;
  int columns;
  int begin;
  int rows;
  const T* pivots;  // the source's, if their signs matter
};

template <class T>
struct UpdateSpace {
  // SIDE columns of the left operand and then the right. The padding puts a warp's two crews in
  // different banks.
  T operands[SIDE][OPERAND_ROWS + SIDE];
  int place[OPERAND_ROWS];  // each operand row's row, or column, in the target
  int tile_rows[TILE_ROWS];
  Piece<T> pieces[PIECES_AT_ONCE];
};

// What one thread has of a column of the two operands.
template <class T, int GROUPS>
struct Operands {
  T left[ROW_GROUPS];
  T right[GROUPS];
  bool negative;  // whether the column's pivot is
};

// Crew c reads the source's column `from + c`. Whatever lies outside the piece is zero.
template <int GROUPS, bool PERTURBS, class T>
__device__ __forceinline__ Operands<T, GROUPS> fetch_operands(const Piece<T>& piece,
                                                              long long twin, int from) {
  Operands<T, GROUPS> fetched = {};
  if (from + crew() >= piece.source.width) return fetched;
  const T* left = &piece.source.at(piece.begin, from + crew()) + member();
  const T* right = &piece.source.at(piece.first, from + crew()) + member() + twin;
  int rows = piece.rows - member(), columns = piece.columns - member();
#pragma unroll
  for (int i = 0; i < ROW_GROUPS; i++)
    if (i * SIDE < rows) fetched.left[i] = left[i * SIDE];
#pragma unroll
  for (int j = 0; j < GROUPS; j++)
    if (j * SIDE < columns) fetched.right[j] = right[j * SIDE];
  if (PERTURBS && piece.pivots) fetched.negative = copysign(T(1), piece.pivots[from + crew()]) < 0;
  return fetched;
}

template <int GROUPS, class T>
__device__ __forceinline__ void share_operands(const Operands<T, GROUPS>& fetched,
                                               UpdateSpace<T>& space) {
  T* column = space.operands[crew()] + member();
#pragma unroll
  for (int i = 0; i < ROW_GROUPS; i++) column[i * SIDE] = fetched.left[i];
#pragma unroll
  for (int j = 0; j < GROUPS; j++)
    column[TILE_ROWS + j * SIDE] = fetched.negative ? -fetched.right[j] : fetched.right[j];
}

// Only the first HIGH groups of rows and WIDE of columns, or as few as hold the piece.
template <int HIGH, int WIDE, int GROUPS, class T>
__device__ __forceinline__ void multiply(const UpdateSpace<T>& space, int rows, int columns,
                                         int depth, T (&sums)[ROW_GROUPS][GROUPS]) {
  if constexpr (HIGH == ROW_GROUPS && WIDE > GROUPS / 2 + 1) {
    if (columns <= (WIDE - 1) * SIDE)
      return multiply<HIGH, WIDE - 1>(space, rows, columns, depth, sums);
  }
  if constexpr (HIGH > 1) {
    if (rows <= (HIGH - 1) * SIDE) return multiply<HIGH - 1, WIDE>(space, rows, columns, depth, sums);
  }
#pragma unroll 2
  for (int k = 0; k < depth; k++) {
    T left[HIGH];
#pragma unroll
    for (int i = 0; i < HIGH; i++) left[i] = space.operands[k][i * SIDE + member()];
#pragma unroll
    for (int j = 0; j < WIDE; j++) {
      T right = space.operands[k][TILE_ROWS + j * SIDE + crew()];
#pragma unroll
      for (int i = 0; i < HIGH; i++) sums[i][j] = fma(left[i], right, sums[i][j]);
    }
  }
}

// The factor's row that is this thread's row of the operands, or -1 if the piece has none there.
template <class T>
__device__ __forceinline__ int operand_row(const Piece<T>& piece) {
  int i = threadIdx.x, j = i - TILE_ROWS;
  if (j < 0) return i < piece.rows ? piece.source.rows[piece.begin + i] : -1;
  return j < piece.columns ? piece.source.rows[piece.first + j] : -1;
}

template <class T>
__device__ __forceinline__ int place_in_target(const Panel<T>& target, int top, int row,
                                               const UpdateSpace<T>& space) {
  if (row < 0) return -1;
  if (threadIdx.x >= TILE_ROWS) return row - target.first;
  return top + first_at_least(space.tile_rows, 0, min(TILE_ROWS, target.height - top), row);
}

// Subtract the sums of SCATTER_GROUPS column groups, from `first` on. All their loads come before
// the first store, or each would have to wait for the store before it.
template <int GROUPS, class T>
__device__ __forceinline__ void scatter(const Panel<T>& target, const UpdateSpace<T>& space,
                                        int first, T (&sums)[ROW_GROUPS][GROUPS]) {
#pragma unroll
  for (int pass = 0; pass < 2; pass++) {
#pragma unroll
    for (int j = 0; j < GROUPS; j++) {
      if (j < first || j >= first + SCATTER_GROUPS) continue;
      int column = space.place[TILE_ROWS + j * SIDE + crew()];
#pragma unroll
      for (int i = 0; i < ROW_GROUPS; i++) {
        int row = space.place[i * SIDE + member()];
        if (column < 0 || row < column) continue;
        if (pass == 0) sums[i][j] = target.at(row, column) - sums[i][j];
        if (pass == 1) target.at(row, column) = sums[i][j];
      }
    }
  }
}

// The next columns are on their way from global memory while these are multiplied. The first
// barrier also puts this piece after the last one, which other threads scattered.
template <int GROUPS, bool PERTURBS, class T>
__device__ __forceinline__ void subtract_piece(const Panel<T>& target, int top, long long twin,
                                               const Piece<T>& piece, UpdateSpace<T>& space) {
  T sums[ROW_GROUPS][GROUPS] = {};
  Operands<T, GROUPS> fetched = fetch_operands<GROUPS, PERTURBS>(piece, twin, 0);
  int row = operand_row(piece), width = piece.source.width;
  bool has_entries = member() < piece.rows && crew() < piece.columns;
  for (int from = 0; from < width; from += SIDE) {
    __syncthreads();
    share_operands(fetched, space);
    if (from == 0 && threadIdx.x < OPERAND_ROWS)
      space.place[threadIdx.x] = place_in_target(target, top, row, space);
    __syncthreads();
    fetched = fetch_operands<GROUPS, PERTURBS>(piece, twin, from + SIDE);
    if (has_entries)
      multiply<ROW_GROUPS, GROUPS>(space, piece.rows, piece.columns, min(SIDE, width - from), sums);
  }
  if (!has_entries) return;
#pragma unroll
  for (int first = 0; first < GROUPS; first += SCATTER_GROUPS) scatter(target, space, first, sums);
}

template <class T>
__device__ __forceinline__ Piece<T> open_piece(const Layout& layout, Factor<T> factor,
                                               const Jobs& jobs, int item, bool is_signed) {
  const int* fields = jobs.items + (long long)item * PIECE_FIELDS;
  Panel<T> source = open_panel(layout, factor, fields[0]);
  return {source, fields[1], fields[2] - fields[1], fields[3], fields[4] - fields[3],
          is_signed ? &factor.reciprocal(source.first) : nullptr};
}

// Do one job, whose tile has at most WIDEST columns. Narrow pieces take fewer registers and turns.
template <int WIDEST, bool PERTURBS, class T>
__device__ __forceinline__ void update_tile(const Layout& layout, Factor<T> factor,
                                            const Jobs& jobs, int job, const Rule<T>& rule,
                                            UpdateSpace<T>& space) {
  int tile = jobs.owner[job], top = layout.tile_top[tile], rank = threadIdx.x;
  Panel<T> target = open_panel(layout, factor, layout.tile_panel[tile]);
  int stop = jobs.item_start[job + 1];
  for (int next = jobs.item_start[job]; next < stop; next += PIECES_AT_ONCE) {
    int count = min(PIECES_AT_ONCE, stop - next);
    __syncthreads();
    if (rank < count)
      space.pieces[rank] =
          open_piece(layout, factor, jobs, next + rank, PERTURBS && rule.has_signs);
    if (rank < min(TILE_ROWS, target.height - top)) space.tile_rows[rank] = target.rows[top + rank];
    __syncthreads();
    for (int i = 0; i < count; i++) {
      const Piece<T>& piece = space.pieces[i];
      if (piece.columns <= SIDE) {
        subtract_piece<1, PERTURBS>(target, top, factor.twin, piece, space);
      } else if (WIDEST <= SUBTREE_COLUMNS || piece.columns <= SUBTREE_COLUMNS) {
        subtract_piece<SUBTREE_COLUMNS / SIDE, PERTURBS>(target, top, factor.twin, piece, space);
      } else {
        subtract_piece<WIDEST / SIDE, PERTURBS>(target, top, factor.twin, piece, space);
      }
    }
  }
}
