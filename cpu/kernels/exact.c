/* The exact sum at the speed of dgemm. Products are exact in doubles, so only additions can err.
 * The rows' norms either prove that none did, or bound the error; a sum that lies too near a
 * rounding boundary for that bound is done again by common/numerics/exact_sum.h. */
#include "cpu/kernels/general.h"

#include "cpu/kernels/formats.h"

#define BLOCK_ROUTES (LANES == 16 ? 8 : 4) /* as many sums as the registers hold */

INLINE void extend_routes(const factors *a, const factors *b, int count, int first, int routes,
                          dot_sums *sums)
{
    vdouble parts[BLOCK_ROUTES][2];
    UNROLLED
    for (int i = 0; i < routes; i++)
        parts[i][0] = parts[i][1] = vd_all(0);
    for (int k = 0; k < count; k++) {
        UNROLLED
        for (int i = 0; i < routes; i++) {
            const vdouble element = vd_all(a->values[k].lanes[first + i]);
            parts[i][0] = vd_mul_add(element, b->values[k].halves[0], parts[i][0]);
            parts[i][1] = vd_mul_add(element, b->values[k].halves[1], parts[i][1]);
        }
    }
    UNROLLED
    for (int i = 0; i < routes; i++) {
        sums[first + i].exact.halves[0] += parts[i][0];
        sums[first + i].exact.halves[1] += parts[i][1];
    }
}

void extend_exact(const factors *a, const factors *b, int count, int routes, dot_sums *sums)
{
    int done = 0;
    for (; routes - done >= BLOCK_ROUTES; done += BLOCK_ROUTES)
        extend_routes(a, b, count, done, BLOCK_ROUTES, sums);
    for (; routes - done >= 2; done += 2)
        extend_routes(a, b, count, done, 2, sums);
    if (done < routes)
        extend_routes(a, b, count, done, 1, sums);
}

void start_magnitudes(magnitudes *sizes)
{
    for (int half = 0; half < 2; half++) {
        sizes->squares.halves[half] = vd_all(0);
        sizes->least.halves[half] = vd_all(INFINITY);
        sizes->bits[half] = (vlong){0};
    }
}

/* Every element is a multiple of the row's unit: the last place that any significand uses, in the
 * binade of the least element. */
void end_magnitudes(magnitudes *sizes)
{
    for (int lane = 0; lane < LANES; lane++)
        sizes->norm.lanes[lane] = sqrt(sizes->squares.lanes[lane]);
    for (int half = 0; half < 2; half++) {
        const vlong bits = sizes->bits[half] | (int64_t)1 << 52;
        const vdouble last_place = (vdouble)((vlong)vd_all(1) + (bits & -bits)) - 1;
        const vdouble unit = sizes->unit.halves[half] =
            vd_power((vdouble)((vlong)sizes->least.halves[half] + 1)) * last_place;
        sizes->norm_in_units.halves[half] = sizes->norm.halves[half] / unit;
    }
}

NOT_INLINED vfloat redo_lanes(const exact_chain *chain, vint unsure, vfloat c, vfloat result)
{
    moebit_exact_sum sums[LANES];
    for (int lane = 0; lane < LANES; lane++)
        moebit_exact_start(&sums[lane], c[lane]);
    factors *a = &chain->spare[0], *b = &chain->spare[1];
    for (int64_t first = chain->first; first < chain->end; first += INTERVAL) {
        decode_interval(chain->plan, chain->a, first, a, NULL);
        decode_interval(chain->plan, chain->b, first, b, NULL);
        const int count = (int)moebit_least(INTERVAL, chain->end - first);
        for (int lane = 0; lane < LANES; lane++) {
            double head = sums[lane].head;
            for (int k = 0; k < count && unsure[lane]; k++)
                head = moebit_exact_add_to(
                    &sums[lane], head, a->values[k].lanes[chain->lane] * b->values[k].lanes[lane]);
            sums[lane].head = head;
        }
    }
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = unsure[lane] ? moebit_exact_round(&sums[lane]) : result[lane];
    return result;
}

vfloat round_exact(const exact_chain *chain, const lane_doubles *sum, vfloat c)
{
    /* A term passes through the additions of its interval, then one for each interval. The bounds
     * are twice what they need be, which covers their own rounding. */
    const int64_t additions = INTERVAL + (chain->end - chain->first) / INTERVAL + 1;
    const double a_error = chain->a_sizes->norm.lanes[chain->lane] * (double)additions * 0x1p-52;
    const double a_units = chain->a_sizes->norm_in_units.lanes[chain->lane];
    vdouble below[2], above[2];
    UNROLLED
    for (int half = 0; half < 2; half++) {
        const vdouble head = sum->halves[half], term = v_widen(c, half);
        const vdouble total = head + term, taken = total - head;
        const vdouble lost = (head - (total - taken)) + (term - taken);
        const vlong may_err =
            (vlong)(chain->b_sizes->norm_in_units.halves[half] * a_units > 0x1p52) |
            (vlong)(lost != 0);
        const vdouble bound = chain->b_sizes->norm.halves[half] * a_error + vd_abs(total) * 0x1p-50;
        const vdouble error = (vdouble)((vlong)bound & may_err & (vlong)(vd_abs(total) <= DBL_MAX));
        below[half] = total - error;
        above[half] = total + error;
    }
    const vfloat result = v_narrow(above[0], above[1]);
    const vint unsure = ((vint)v_narrow(below[0], below[1]) != (vint)result) & ~v_is_nan(result);
    return v_any(unsure) ? redo_lanes(chain, unsure, c, result) : result;
}
