// c = a @ b, for float32 matrices that fit in a core's cache. a and b have any strides, and c is contiguous.
// A panel of b's columns is copied side by side, and a tile of c is summed in registers (Goto and van de Geijn 2008).
#include <torch/csrc/inductor/cpp_prefix.h>

#include <vector>

using Vector = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vector::size();
constexpr int64_t WIDEST = LANES == 16 ? 4 : 2;  // vectors in a tile's row: AVX-512 has twice the registers
constexpr int64_t TALLEST = 6;                   // rows in a tile
constexpr int64_t CACHE_LINE = 16;               // floats

struct Matrix {
    const float* data;
    int64_t rows, columns;
    int64_t down, across;  // the strides

    Matrix transposed() const { return {data, columns, rows, across, down}; }
};

#ifdef BF16  // each float stands for two bfloat16 numbers that are neighbours in the sum
static Vector add_product(Vector sum, Vector x, Vector y) {
    return _mm512_dpbf16_ps(sum, (__m512bh)(__m512)x, (__m512bh)(__m512)y);
}

// m's columns, of which there is an even number, rounded and joined in pairs. One of its strides is 1.
static Matrix paired(Matrix m, std::vector<float>& space) {
    const int64_t pairs = m.columns / 2;
    space.resize(std::max<size_t>(space.size(), m.rows * pairs));
    const auto load = [&](int64_t start, int64_t count) {
        return Vector::loadu(m.data + start, std::clamp<int64_t>(count, 0, LANES));
    };
    if (m.across == 1) {
        for (int64_t i = 0; i < m.rows; i++)
            for (int64_t k = 0; k < m.columns; k += 2 * LANES) {
                const int64_t start = i * m.down + k, left = m.columns - k;
                const Vector both = (__m512)_mm512_cvtne2ps_pbh(load(start + LANES, left - LANES), load(start, left));
                both.store(&space[i * pairs + k / 2], std::min(LANES, left / 2));
            }
        return {space.data(), m.rows, pairs, pairs, 1};
    }
    const __m512i in_turns = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,
                                              23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    for (int64_t k = 0; k < pairs; k++)
        for (int64_t i = 0; i < m.rows; i += LANES) {
            const int64_t start = 2 * k * m.across + i, left = m.rows - i;
            const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(load(start + m.across, left), load(start, left));
            const Vector both = (__m512)_mm512_permutexvar_epi16(in_turns, halves);
            both.store(&space[k * m.rows + i], std::min(LANES, left));
        }
    return {space.data(), m.rows, pairs, 1, m.rows};
}
#else
static Vector add_product(Vector sum, Vector x, Vector y) { return at::vec::fmadd(x, y, sum); }

static Matrix paired(Matrix m, std::vector<float>&) { return m; }
#endif

// Copies b into rows of WIDTH vectors.
template <int64_t WIDTH>
static void pack(Matrix b, Vector* panel) {
    float* flat = reinterpret_cast<float*>(panel);
    for (int64_t j = 0; j < b.columns; j += LANES) {
        const int64_t count = std::min(LANES, b.columns - j);
        int64_t k = 0;
        for (; b.across == 1 && k < b.rows; k++)
            panel[k * WIDTH + j / LANES] = Vector::loadu(b.data + k * b.down + j, count);
        for (; b.down == 1 && count == LANES && k + LANES <= b.rows; k += LANES)
            at::vec::transpose_mxn<float, LANES, LANES>(
                b.data + j * b.across + k, b.across, flat + k * WIDTH * LANES + j, WIDTH * LANES);
        for (; k < b.rows; k++) {
            panel[k * WIDTH + j / LANES] = 0.f;
            for (int64_t lane = 0; lane < count; lane++)
                flat[k * WIDTH * LANES + j + lane] = b.data[k * b.down + (j + lane) * b.across];
        }
    }
}

// b has at most WIDTH vectors of columns, and `down` is c's stride.
template <int64_t WIDTH>
static void multiply(Matrix a, Matrix b, float* c, int64_t down) {
    thread_local std::vector<Vector> space;
    space.resize(std::max<size_t>(space.size(), b.rows * WIDTH));
    Vector* panel = space.data();
    pack<WIDTH>(b, panel);
    for (int64_t top = 0; top < a.rows; top += TALLEST) {
        int64_t rows[TALLEST];  // past the end, the last one is worked out again
        Vector sums[TALLEST][WIDTH];
#pragma GCC unroll 8
        for (int64_t i = 0; i < TALLEST; i++) {
            rows[i] = std::min(top + i, a.rows - 1);
#pragma GCC unroll 8
            for (int64_t j = 0; j < WIDTH; j++) sums[i][j] = 0.f;
        }
        // The next tile's part of a is fetched meanwhile: one run of memory, or the next line of each column.
        const float* next = a.data + (a.across == 1 ? (top + TALLEST) * a.down : top + CACHE_LINE);
        const int64_t hop = a.across == 1 ? TALLEST : a.across;
#pragma GCC unroll 4
        for (int64_t k = 0; k < a.columns; k++) {
            __builtin_prefetch(next + k * hop, 0, 2);
#pragma GCC unroll 8
            for (int64_t i = 0; i < TALLEST; i++) {
                const Vector factor = a.data[rows[i] * a.down + k * a.across];
#pragma GCC unroll 8
                for (int64_t j = 0; j < WIDTH; j++) sums[i][j] = add_product(sums[i][j], factor, panel[k * WIDTH + j]);
            }
        }
#pragma GCC unroll 8
        for (int64_t i = 0; i < TALLEST; i++) {
#pragma GCC unroll 8
            for (int64_t j = 0; j < WIDTH; j++)
                sums[i][j].store(c + rows[i] * down + j * LANES, std::clamp<int64_t>(b.columns - j * LANES, 0, LANES));
        }
    }
}

extern "C" void kernel(const float* a, const float* b, float* c, int64_t rows, int64_t inner, int64_t columns,
                       int64_t a_down, int64_t a_across, int64_t b_down, int64_t b_across, int64_t threads) {
    const int64_t height = (rows + threads - 1) / threads;  // threads share out rows, as in the loops around a product
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t top = 0; top < rows; top += height) {
        thread_local std::vector<float> a_space, b_space;
        const Matrix band = paired({a + top * a_down, std::min(height, rows - top), inner, a_down, a_across}, a_space);
        for (int64_t left = 0; left < columns; left += WIDEST * LANES) {
            Matrix panel{b + left * b_across, inner, std::min(WIDEST * LANES, columns - left), b_down, b_across};
            panel = paired(panel.transposed(), b_space).transposed();
            float* corner = c + top * columns + left;
            if (panel.columns <= LANES)
                multiply<1>(band, panel, corner, columns);
            else if (panel.columns <= 2 * LANES)
                multiply<2>(band, panel, corner, columns);
            else
                multiply<WIDEST>(band, panel, corner, columns);
        }
    }
}
