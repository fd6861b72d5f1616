// A matrix in the caller's own storage. See products.py.
#pragma once
#include "../runtime/matvec.cuh"

// Compressed rows of square blocks. x is (worlds, width, columns), and y has `height` rows.
template <class T>
struct Matrix {
  const int* start;
  const int* indices;
  const int* slots;  // where each value is, or null if they are in the order of `indices`
  const T* values;   // (worlds, stored)
  int stored;
  int height;
  int width;
  int blocksize;
};
