/* Steps with a blocksolve factor, from C and C++. Nothing has to be linked.
 *
 * Python makes the factor and its handle, `h = F.native()`, and passes on `h.address`. That points
 * to a `blocksolve_handle` for as long as `h` lives:
 *
 *     const blocksolve_handle *h = (const blocksolve_handle *)address;
 *     if (h->version != BLOCKSOLVE_HANDLE_VERSION || h->real_size != sizeof(double)) ...
 *     int64_t failed = h->factor_solve(h, values, b, x, NULL, NULL, 0);
 *
 * A call runs on the calling thread. It needs no GIL, and allocates nothing.
 */
#ifndef BLOCKSOLVE_H
#define BLOCKSOLVE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BLOCKSOLVE_HANDLE_VERSION 1

/* A call returns the number of worlds whose `failure` is not 0; or it touches nothing, and: */
enum blocksolve_refusal {
    BLOCKSOLVE_STALE = -1,  /* the factor's plan, kind or stored order has changed since native() */
    BLOCKSOLVE_BUSY = -2,   /* another call is using the factor */
    BLOCKSOLVE_INVALID = -3 /* an array is missing, x overlaps an input, or a flag is unknown; or
                               the factor has keep=False, and offers only factor_solve; or a shift
                               needs other pivots, so refactor with one before native() */
};

/* The last argument of a call is 0, or a sum of these. */
enum blocksolve_flag {
    BLOCKSOLVE_TRANSPOSE = 1,      /* solve with the transposed matrix */
    BLOCKSOLVE_WHERE_BY_BLOCK = 2, /* `where` is [worlds][blocks] */
    BLOCKSOLVE_SHIFT_SHARED = 4,   /* `shift` is [n], for all worlds */
    BLOCKSOLVE_SHIFT_SCALAR = 8    /* `shift` points to one number, for all rows */
};

/* The codes in `failure`, as in Python's `blocksolve.Failure`. */
enum blocksolve_failure {
    BLOCKSOLVE_NONE = 0,
    BLOCKSOLVE_FLOORED = 1,
    BLOCKSOLVE_ILL_CONDITIONED = 2,
    BLOCKSOLVE_INACCURATE = 3,
    BLOCKSOLVE_NONFINITE = 4,
    BLOCKSOLVE_SINGULAR = 5,
    BLOCKSOLVE_NOT_POSITIVE_DEFINITE = 6,
    BLOCKSOLVE_NOT_SYMMETRIC = 7,
    BLOCKSOLVE_BAD_INDEX = 8,
    BLOCKSOLVE_CAPACITY = 9
};

typedef struct blocksolve_handle blocksolve_handle;

/* More follows these members, so pass the pointer on, and never a copy of the struct.
 *
 * Arrays are contiguous, and their numbers have the factor's type:
 *   values  [worlds][nnz], in the matrix's stored order; NULL for a ContactMatrix, whose own
 *           arrays are read
 *   b, x    [worlds][n]; x may be b
 *   where   [worlds], or NULL for all. What has a 0 keeps its factor, and its entries of x
 *   shift   [worlds][n], or NULL. The matrix that is factored is A + diag(shift)
 */
struct blocksolve_handle {
    int64_t version;   /* BLOCKSOLVE_HANDLE_VERSION; if it differs, read no further */
    int64_t real_size; /* 4 for float, and 8 for double */
    int64_t worlds;    /* 1 if the factor has no batch */
    int64_t n;
    int64_t nnz;            /* the values of one world; 0 for a ContactMatrix */
    int64_t blocks;         /* len(F.plan.blocks) */
    const int32_t *status;  /* [worlds]: F.status, which is 0, or 1 + the row that failed */
    const int32_t *failure; /* [worlds]: F.failure */

    int64_t (*factor_solve)(const blocksolve_handle *h, const void *values, const void *b, void *x,
                            const uint8_t *where, const void *shift, int64_t flags);
    int64_t (*refactor)(const blocksolve_handle *h, const void *values, const uint8_t *where,
                        const void *shift, int64_t flags);
    int64_t (*solve)(const blocksolve_handle *h, const void *b, void *x, const uint8_t *where,
                     int64_t flags);
};

#ifdef __cplusplus
}
#endif

#endif
