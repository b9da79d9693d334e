/* The tensor-core step of common/numerics/mma.h, for one route and LANES columns. Doubles hold
 * every term exactly, and carry an infinity or NaN through to the result as IEEE addition decides.
 */
#include "cpu/kernels/general.h"

#include "cpu/kernels/formats.h"

#define LOWERED_PRODUCTS 16
#define BEYOND_FP32 0x1p128

/* The model's parameters as powers of two. */
typedef struct step_shape {
    int products;
    double grid, result_unit, least_top;
} step_shape;

typedef enum step_kind {
    STEP_PLAIN,
    STEP_GROUPED,
    STEP_LOWERED, /* takes two elements and skips two */
} step_kind;

typedef struct operands {
    const factors *a, *b;
    int lane;
} operands;

INLINE vdouble float_power(vdouble x)
{
    return vd_max(vd_min(vd_power(x), vd_all(BEYOND_FP32)), vd_all(FLT_MIN));
}

INLINE vfloat step(const step_shape *shape, step_kind kind, operands from, int first, vfloat c)
{
    const int products = kind == STEP_LOWERED ? LOWERED_PRODUCTS : shape->products;
    const int term_products = kind == STEP_GROUPED ? MOEBIT_FP4_GROUP : 1;
    vdouble top[2], to_grid[2], sum[2];
    UNROLLED
    for (int half = 0; half < 2; half++)
        top[half] = vd_all(shape->least_top);
#pragma GCC unroll 8
    for (int i = 0; i < products; i++) {
        const int k = first + (kind == STEP_LOWERED ? i + (i & ~1) : i);
        UNROLLED
        for (int half = 0; half < 2; half++)
            top[half] = vd_max(top[half],
                               from.b->powers[k].halves[half] * from.a->powers[k].lanes[from.lane]);
    }
    UNROLLED
    for (int half = 0; half < 2; half++) {
        const vdouble wide = v_widen(c, half);
        top[half] = vd_max(top[half], (vdouble)((vlong)float_power(wide) & (vlong)(wide != 0)));
        to_grid[half] = shape->grid * vd_inverse_power(top[half]);
        sum[half] = vd_trunc(wide * to_grid[half]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < products; i += term_products) {
        const int k = first + (kind == STEP_LOWERED ? i + (i & ~1) : i);
        UNROLLED
        for (int half = 0; half < 2; half++) {
            vdouble term = from.b->values[k].halves[half] * from.a->values[k].lanes[from.lane];
            UNROLLED
            for (int j = 1; j < term_products; j++)
                term = vd_mul_add(from.b->values[k + j].halves[half],
                                  vd_all(from.a->values[k + j].lanes[from.lane]), term);
            sum[half] += vd_trunc(term * to_grid[half]);
        }
    }
    UNROLLED
    for (int half = 0; half < 2; half++) {
        const vdouble value = sum[half] * vd_inverse_power(to_grid[half]);
        const vdouble bounded = vd_max(vd_all(-BEYOND_FP32), vd_min(vd_all(BEYOND_FP32), value));
        const vdouble unit = float_power(bounded) * shape->result_unit;
        sum[half] = vd_trunc(bounded * vd_inverse_power(unit)) * unit + 0.0;
    }
    return v_narrow(sum[0], sum[1]);
}

INLINE void extend(const step_shape *shape, step_kind kind, operands from, int count, int routes,
                   dot_sums *sums)
{
    /* Routes vary fastest, so that steps that follow one another are independent. */
    for (int first = 0; first < count; first += shape->products) {
        for (from.lane = 0; from.lane < routes; from.lane++) {
            vfloat *chain = &sums[from.lane].chain;
            if (kind == STEP_LOWERED)
                *chain +=
                    step(shape, kind, from, first + 2, step(shape, kind, from, first, v_all(0)));
            else
                *chain = step(shape, kind, from, first, *chain);
        }
    }
}

void KERNEL(extend_model)(const moebit_dot_plan *plan, const factors *a, const factors *b,
                          int count, int routes, dot_sums *sums)
{
    const moebit_mma_model *model = &plan->model;
    const step_shape shape = {model->products, moebit_pow2_double(model->grid_bits),
                              moebit_pow2_double(-model->result_bits),
                              moebit_pow2_double(model->least_exponent)};
    const operands from = {a, b, 0};
    if (plan->reading == MOEBIT_READ_AS_FP16)
        extend(&shape, STEP_LOWERED, from, count, routes, sums);
    else if (model->term_products > 1)
        extend(&shape, STEP_GROUPED, from, count, routes, sums);
    else
        extend(&shape, STEP_PLAIN, from, count, routes, sums);
}
