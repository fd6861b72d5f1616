// Each world's own Jᵀ as right-hand sides, for a Schur complement.
#include "rows.cuh"

// `groups` thread blocks share a world. A warp owns a row of J, which is a column of `out`, and
// writes over the zeros there. Of the places that have one column, the first stores their sum.
template <class T>
__global__ void spread_contacts(Contacts<T> contacts, int groups, T* out, int width) {
  World<T> own(contacts, blockIdx.x / groups);
  bool is_good = own.has_good_indices();
  int row = blockIdx.x % groups * (blockDim.x / WARP) + threadIdx.x / WARP;
  int lane = threadIdx.x % WARP;
  if (row >= (is_good ? own.count : contacts.rows)) return;
  T* target = out + own.world * contacts.n * width + row;
  if (!is_good) {
    for (long long i = lane; i < contacts.n; i += WARP) target[i * width] = Limits<T>::nan();
    return;
  }
  for (int place = lane; place < contacts.width; place += WARP) {
    int column = own.new_column(row, place);
    if (column >= 0) target[(long long)column * width] = own.value(row, column);
  }
}
