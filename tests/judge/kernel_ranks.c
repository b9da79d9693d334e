/* The kernel's layer on several ranks, one after another. */
#include "tests/judge/kernel.h"

#include <math.h>

static void add_normalized(const kernel *k, const float *y, float *sum, int64_t tokens,
                           int64_t cols)
{
    const float *gain = input(k, "norm_weight");
    for (int64_t first = 0; gain && first < tokens * cols; first += cols) {
        float square = 0;
        for (int64_t col = 0; col < cols; col++)
            square += y[first + col] * y[first + col] / (float)cols;
        for (int64_t col = 0; col < cols; col++)
            sum[first + col] +=
                y[first + col] / sqrtf(square + number(k, "eps", 1e-6f)) * gain[col];
    }
}

void run_ranks(kernel k)
{
    int64_t tokens = extent(&k, "x", 0), cols = extent(&k, "w2", 1);
    float *y = floats(tokens * cols), *norm = floats(tokens * cols);
    k.ranks = (int)number(&k, "ranks", 1);
    for (k.rank = 0; k.rank < k.ranks; k.rank++) {
        run_layer(&k);
        const float *part = input(&k, "out.y");
        for (int64_t i = 0; i < tokens * cols; i++)
            y[i] = k.style.atomic ? bf16(y[i] + part[i]) : y[i] + part[i];
        if (has(&k, "N4"))
            add_normalized(&k, part, norm, tokens, cols);
    }
    store(&k, "out.y", y, tokens, cols, MOEBIT_DTYPE_BF16);
    if (!has(&k, "N4"))
        add_normalized(&k, input(&k, "out.y"), norm, tokens, cols);
    if (moebit_file_find(k.file, "norm_weight"))
        store(&k, "out.norm", norm, tokens, cols, MOEBIT_DTYPE_BF16);
}
