// A small engine: ropes of springs in a plane, stepped by linearised backward Euler.
// cpp_engine.py compiles it, and hands it a factor for its pattern. No Python runs in the loop.

#include <algorithm>
#include <cmath>
#include <vector>

#include <blocksolve.h>

namespace {

constexpr double GRAVITY = 9.81, DRAG = 2.0, TIME_STEP = 0.01;  // DRAG is per second

struct Rope {
    int64_t nodes;
    double mass, rest, stiffness;  // of each node, and of each spring
    double (*position)[2], (*velocity)[2];

    // Fill (M (1 + h c) + h² K) v = M v₀ + h f. Node 0 hangs from the origin. The matrix is a BSR,
    // in which the 2×2 block of nodes i and j is number 2 i + j.
    void assemble(double (*A)[2][2], double (*b)[2]) const {
        const double h = TIME_STEP;
        for (int64_t i = 0; i < nodes; ++i) {
            double along[2];
            for (int r = 0; r < 2; ++r) along[r] = position[i][r] - (i ? position[i - 1][r] : 0);
            const double length = std::hypot(along[0], along[1]);
            const double taut = std::max(0.0, 1 - rest / length);  // keeps the matrix definite
            for (int r = 0; r < 2; ++r) {
                const double impulse = h * stiffness * (1 - rest / length) * along[r];
                b[i][r] = mass * (velocity[i][r] - (r == 1) * h * GRAVITY) - impulse;
                if (i) b[i - 1][r] += impulse;
                for (int c = 0; c < 2; ++c) {
                    const double axial = along[r] * along[c] / (length * length);
                    const double k = h * h * stiffness * (axial + taut * ((r == c) - axial));
                    A[3 * i][r][c] = k + (r == c) * mass * (1 + h * DRAG);
                    if (i) A[3 * i - 3][r][c] += k;
                    if (i) A[3 * i - 2][r][c] = A[3 * i - 1][r][c] = -k;
                }
            }
        }
    }
};

}  // namespace

// Advance `position` and `velocity`, which are [worlds][nodes][2]. Returns 0, or else what the
// first step that failed returned.
extern "C" int64_t simulate(const blocksolve_handle *h, int64_t steps, double mass, double rest,
                            const double *stiffness, double *position, double *velocity) {
    if (h->version != BLOCKSOLVE_HANDLE_VERSION || h->real_size != sizeof(double))
        return BLOCKSOLVE_INVALID;
    std::vector<double> values(h->worlds * h->nnz), b(h->worlds * h->n);
    const auto pairs = [](double *numbers) { return reinterpret_cast<double (*)[2]>(numbers); };
    for (int64_t step = 0; step < steps; ++step) {
        for (int64_t world = 0; world < h->worlds; ++world) {
            const int64_t first = world * h->n;
            const Rope rope{h->n / 2, mass, rest, stiffness[world],
                            pairs(position + first), pairs(velocity + first)};
            rope.assemble(reinterpret_cast<double (*)[2][2]>(&values[world * h->nnz]),
                          pairs(&b[first]));
        }
        int64_t failed = h->factor_solve(h, values.data(), b.data(), velocity, nullptr, nullptr, 0);
        if (failed) return failed;
        for (int64_t i = 0; i < h->worlds * h->n; ++i) position[i] += TIME_STEP * velocity[i];
    }
    return 0;
}
