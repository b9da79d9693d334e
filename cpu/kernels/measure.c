/* What the GEMM on packed weights needs to know of a strip, found once when it is packed. */
#include "cpu/kernels/general.h"

#include "cpu/kernels/strip.h"

/* Rounded up, and NaN stays. */
static float upper_bound(float bound, double size)
{
    const float rounded = (float)(size * (1 + 0x1p-20)) + FLT_MIN;
    return rounded > bound || isnan(rounded) ? rounded : bound;
}

static void measure_rows(const moebit_matrices *matrices, uint8_t *strip)
{
    const moebit_dot_plan plan = {.accumulate = MOEBIT_ACCUMULATE_EXACT, .depth = matrices->cols};
    moebit_chunk_header *header = (moebit_chunk_header *)strip;
    moebit_row_sizes all = {.unit = 1};
    for (int vector = 0; vector < STRIP_VECTORS; vector++) {
        const row_group group = {&matrices->plain, {vector * LANES}, strip};
        factors decoded;
        magnitudes sizes;
        start_magnitudes(&sizes);
        for (int64_t first = 0; first < plan.depth; first += INTERVAL)
            decode_interval(&plan, &group, first, &decoded, &sizes);
        end_magnitudes(&sizes);
        for (int lane = 0; lane < LANES; lane++) {
            const float units = upper_bound(0, sizes.norm_in_units.lanes[lane]);
            all.norm = upper_bound(all.norm, sizes.norm.lanes[lane]);
            all.norm_in_units = upper_bound(all.norm_in_units, units);
            all.unit = (float)fmin(all.unit, sizes.unit.lanes[lane]);
            if (!moebit_is_fp4(matrices->plain.format))
                header->units[vector * LANES + lane] =
                    (uint8_t)moebit_least(moebit_exponent_field(units) + 1, 0xFF);
        }
    }
    header->sizes = all;
}

static bool span_needs_care(moebit_scales_type type, weight_chunk weights, int span)
{
    vint found = vi_all(0);
    for (int v = 0; v < STRIP_VECTORS; v++) {
        found |= weight_scale(type, weights, span, v) > 0x1p7f;
        for (int i = 0; i < MOEBIT_SPAN / 4; i++) {
            /* Bit 7 of each byte that has a fraction and no exponent. */
            const vuint word = (vuint)weight_word(weights, span * MOEBIT_SPAN / 4 + i, v);
            found |= (((word & 0x07070707) + 0x7F7F7F7F) & ~((word & 0x78787878) + 0x78787878) &
                      0x80808080) != 0;
        }
    }
    return v_any(found);
}

void KERNEL(measure_strip)(const moebit_matrices *matrices, uint8_t *strip)
{
    const moebit_format format = matrices->plain.format;
    measure_rows(matrices, strip);
    if (moebit_element_of(format) != MOEBIT_ELEMENT_E4M3)
        return;
    const moebit_strip_layout layout = moebit_strip_layout_of(STRIP_ROWS, matrices);
    for (int64_t chunk = 0; chunk < moebit_chunk_count(layout.depth); chunk++) {
        const moebit_chunk_place place = moebit_chunk_at(&layout, chunk);
        moebit_chunk_header *header = (moebit_chunk_header *)(strip + place.header);
        for (int span = 0; span * MOEBIT_SPAN < place.count; span++)
            header->careful_spans |=
                span_needs_care(moebit_scales_type_of(format), weight_chunk_at(strip, place), span)
                << span;
    }
}
