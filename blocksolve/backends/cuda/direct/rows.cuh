// A whole matrix by rows, over values that stay where they are. See analysis/rows.py.
#pragma once

struct Rows {
  const int* start;
  const int* columns;
  const int* slots;
};
