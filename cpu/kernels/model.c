/* The tensor-core step of common/numerics/mma.h, for LANES columns at a time. Doubles hold
 * every term exactly, and carry an infinity or NaN through to the result as IEEE addition decides.
 */
#include "cpu/kernels/general.h"

#include "cpu/kernels/formats.h"

#define STEP_ROUTES (LANES == 16 ? 4 : 2) /* as many as the registers hold */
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

/* The steps of `routes` lanes of `a`, from `lane` on, are taken side by side: alone, one would wait
 * on its own results. Vector v is half v % 2 of route v / 2. */
typedef struct steps {
    const factors *a, *b;
    step_kind kind;
    int lane, routes;
} steps;

INLINE vdouble product(const lane_doubles *a, const lane_doubles *b, steps at, int k, int v)
{
    return b[k].halves[v % 2] * a[k].lanes[at.lane + v / 2];
}

INLINE int element(steps at, int first, int i)
{
    return first + (at.kind == STEP_LOWERED ? i + (i & ~1) : i);
}

INLINE vdouble float_power(vdouble x)
{
    return vd_max(vd_min(vd_power(x), vd_all(BEYOND_FP32)), vd_all(FLT_MIN));
}

INLINE vdouble cut(const step_shape *shape, vdouble sum)
{
    const vdouble bounded = vd_max(vd_all(-BEYOND_FP32), vd_min(vd_all(BEYOND_FP32), sum));
    const vdouble unit = float_power(bounded) * shape->result_unit;
    return vd_trunc(bounded * vd_inverse_power(unit)) * unit + 0.0;
}

/* Replaces each route's c. */
INLINE void step(const step_shape *shape, steps at, int first, vfloat *c)
{
    const int products = at.kind == STEP_LOWERED ? LOWERED_PRODUCTS : shape->products;
    const int term_products = at.kind == STEP_GROUPED ? MOEBIT_FP4_GROUP : 1;
    vdouble top[2 * STEP_ROUTES], to_grid[2 * STEP_ROUTES], sum[2 * STEP_ROUTES];
    UNROLLED
    for (int v = 0; v < 2 * at.routes; v++) {
        sum[v] = v_widen(c[v / 2], v % 2);
        top[v] = vd_max((vdouble)((vlong)float_power(sum[v]) & (vlong)(sum[v] != 0)),
                        vd_all(shape->least_top));
    }
    for (int i = 0; i < products; i++) {
        UNROLLED
        for (int v = 0; v < 2 * at.routes; v++)
            top[v] =
                vd_max(top[v], product(at.a->powers, at.b->powers, at, element(at, first, i), v));
    }
    UNROLLED
    for (int v = 0; v < 2 * at.routes; v++) {
        to_grid[v] = shape->grid * vd_inverse_power(top[v]);
        sum[v] = vd_trunc(sum[v] * to_grid[v]);
    }
    for (int i = 0; i < products; i += term_products) {
        const int k = element(at, first, i);
        vdouble term[2 * STEP_ROUTES];
        UNROLLED
        for (int v = 0; v < 2 * at.routes; v++)
            term[v] = product(at.a->values, at.b->values, at, k, v);
        for (int j = 1; j < term_products; j++) {
            UNROLLED
            for (int v = 0; v < 2 * at.routes; v++)
                term[v] += product(at.a->values, at.b->values, at, k + j, v);
        }
        UNROLLED
        for (int v = 0; v < 2 * at.routes; v++)
            sum[v] += vd_trunc(term[v] * to_grid[v]);
    }
    UNROLLED
    for (int v = 0; v < 2 * at.routes; v++)
        sum[v] = cut(shape, sum[v] * vd_inverse_power(to_grid[v]));
    UNROLLED
    for (int route = 0; route < at.routes; route++)
        c[route] = v_narrow(sum[2 * route], sum[2 * route + 1]);
}

INLINE void extend_routes(const step_shape *shape, steps at, int count, dot_sums *sums)
{
    const bool lowered = at.kind == STEP_LOWERED;
    for (int first = 0; first < count; first += shape->products) {
        vfloat c[STEP_ROUTES];
        for (int route = 0; route < at.routes; route++)
            c[route] = lowered ? v_all(0) : sums[at.lane + route].chain;
        for (int part = 0; part < 1 + lowered; part++)
            step(shape, at, first + 2 * part, c);
        for (int route = 0; route < at.routes; route++)
            sums[at.lane + route].chain =
                lowered ? sums[at.lane + route].chain + c[route] : c[route];
    }
}

INLINE void extend(const step_shape *shape, step_kind kind, const factors *a, const factors *b,
                   int count, int routes, dot_sums *sums)
{
    int lane = 0;
    for (; routes - lane >= STEP_ROUTES; lane += STEP_ROUTES)
        extend_routes(shape, (steps){a, b, kind, lane, STEP_ROUTES}, count, sums);
    for (; lane < routes; lane++)
        extend_routes(shape, (steps){a, b, kind, lane, 1}, count, sums);
}

void extend_model(const moebit_dot_plan *plan, const factors *a, const factors *b, int count,
                  int routes, dot_sums *sums)
{
    const moebit_mma_model *model = &plan->model;
    const step_shape shape = {model->products, moebit_pow2_double(model->grid_bits),
                              moebit_pow2_double(-model->result_bits),
                              moebit_pow2_double(model->least_exponent)};
    if (plan->reading == MOEBIT_READ_AS_FP16)
        extend(&shape, STEP_LOWERED, a, b, count, routes, sums);
    else if (model->term_products > 1)
        extend(&shape, STEP_GROUPED, a, b, count, routes, sums);
    else
        extend(&shape, STEP_PLAIN, a, b, count, routes, sums);
}
