/* Weights into the strips of strips.h. */
#include "cpu/cpu.h"

#include "cpu/nvfp4.h"

#define MOST_GROWTH 1.25 /* from headers and padding: 1.11 for the 96 columns of a shard */
#define TASK_ROWS 128    /* a multiple of every strip */

typedef struct packing {
    const moebit_matrices *matrices;
    int64_t expert;
    const moebit_operand *plain;
    const moebit_cpu_kernels *kernels;
    moebit_strip_layout layout;
} packing;

bool moebit_cpu_can_pack(const moebit_matrices *matrices)
{
    switch (moebit_element_of(matrices->plain.format)) {
    case MOEBIT_ELEMENT_E2M1:
    case MOEBIT_ELEMENT_INT4:
    case MOEBIT_ELEMENT_E4M3:
    case MOEBIT_ELEMENT_BF16:
        return matrices->cols > 0;
    case MOEBIT_ELEMENT_E5M2:
    case MOEBIT_ELEMENT_F16:
    case MOEBIT_ELEMENT_F32:
    case MOEBIT_ELEMENT_NONE:
        break;
    }
    return false;
}

static moebit_strip_layout layout_of(const moebit_context *context, const moebit_matrices *matrices)
{
    return moebit_strip_layout_of(moebit_cpu_kernels_of(context)->strip_rows, matrices);
}

static size_t strips_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    const moebit_strip_layout layout = layout_of(context, matrices);
    return (size_t)moebit_strip_offset(&layout, matrices, matrices->experts, 0);
}

size_t moebit_cpu_packed_bytes(const moebit_context *context, const moebit_matrices *matrices)
{
    if (!moebit_cpu_can_pack(matrices))
        return 0;
    const moebit_strip_layout layout = layout_of(context, matrices);
    const size_t bytes = strips_bytes(context, matrices);
    const int64_t row_bytes = matrices->cols * layout.element_bits / 8 +
                              (matrices->cols >> layout.block_shift) * layout.scale_bytes /
                                  moebit_most(1, matrices->plain.block_rows);
    const int64_t plain_bytes = matrices->experts * matrices->rows * row_bytes;
    return (double)bytes <= MOST_GROWTH * (double)plain_bytes ? bytes : 0;
}

static const uint8_t *row_codes(const packing *job, int64_t row)
{
    return job->plain->data + row * job->plain->data_stride;
}

static uint8_t *word_at(const packing *job, uint8_t *codes, int64_t word, int64_t lane)
{
    return codes + (word * job->layout.rows + lane) * MOEBIT_WORD_BYTES;
}

static void pack_codes(const packing *job, int64_t row, int64_t chunk, uint8_t *strip)
{
    const moebit_chunk_place place = moebit_chunk_at(&job->layout, chunk);
    const int64_t bits = job->layout.element_bits, bytes = place.count * bits / 8;
    const int64_t words = bytes / MOEBIT_WORD_BYTES, step = job->layout.rows * MOEBIT_WORD_BYTES;
    const uint8_t *from = row_codes(job, row) + chunk * MOEBIT_CHUNK * bits / 8;
    uint8_t *to = word_at(job, strip + place.codes, 0, row % job->layout.rows);
    for (int64_t word = 0; word < words; word++, from += MOEBIT_WORD_BYTES, to += step)
        memcpy(to, from, MOEBIT_WORD_BYTES);
    if (bytes % MOEBIT_WORD_BYTES != 0)
        memcpy(to, from, (size_t)(bytes % MOEBIT_WORD_BYTES));
}

/* What the FP4 kernel has learnt of a row's scales. */
typedef struct fp4_row {
    int32_t base, unit;
    bool odd;
} fp4_row;

/* One row's part of a chunk. It is a copy, since every store of a byte would reload the job. */
typedef struct scale_run {
    moebit_operand plain;
    int64_t row, first, blocks; /* the first block, and their number */
    int64_t strip_rows;
    uint8_t *scales, *codes; /* of the row's lane */
} scale_run;

/* The OR of some S, and the largest. */
typedef struct scale_integers {
    uint32_t all, largest;
} scale_integers;

static scale_integers with(scale_integers seen, uint32_t integer)
{
    return (scale_integers){seen.all | integer, integer > seen.largest ? integer : seen.largest};
}

static scale_integers pack_e4m3_scales(scale_run run)
{
    scale_integers seen = {0, 0};
    for (int64_t i = 0; i < run.blocks; i++) {
        const uint32_t integer =
            moebit_scale_integer(*moebit_scale_byte(&run.plain, run.row, run.first + i) & 0x7F);
        if (integer != 0)
            run.scales[i * run.strip_rows] = moebit_pack_scale(integer);
        for (int64_t word = 2 * i; integer == 0 && word < 2 * i + 2; word++)
            memset(run.codes + word * run.strip_rows * MOEBIT_WORD_BYTES, 0, MOEBIT_WORD_BYTES);
        seen = with(seen, integer);
    }
    return seen;
}

static scale_integers pack_e8m0_scales(scale_run run, int32_t base)
{
    const bool fp4 = moebit_is_fp4(run.plain.format);
    const uint8_t *codes = run.plain.data + run.row * run.plain.data_stride;
    scale_integers seen = {0, 0};
    for (int64_t i = 0; i < run.blocks; i++) {
        uint8_t byte = *moebit_scale_byte(&run.plain, run.row, run.first + i);
        /* Zeros come with any scale, and an ordinary one keeps the kernels' arithmetic in range. */
        if (fp4 && byte != 0xFF &&
            moebit_mxfp4_block_is_zero(codes + (run.first + i) * MOEBIT_MX_BLOCK / 2))
            byte = base ? (uint8_t)base : 127;
        run.scales[i * run.strip_rows] = byte;
        seen = with(seen, base ? 1u << (byte - base + MOEBIT_BASE_UNIT) : 0);
    }
    return seen;
}

static scale_integers pack_scale_run(scale_run run, int32_t base)
{
    const int64_t block = moebit_format_block(run.plain.format);
    switch (moebit_scales_type_of(run.plain.format)) {
    case MOEBIT_SCALES_E4M3:
        return pack_e4m3_scales(run);
    case MOEBIT_SCALES_E8M0:
        return pack_e8m0_scales(run, base);
    case MOEBIT_SCALES_F32:
        for (int64_t i = 0; i < run.blocks; i++) {
            const float scale =
                moebit_operand_interval_scale(&run.plain, run.row, (run.first + i) * block);
            memcpy(run.scales + i * run.strip_rows * sizeof scale, &scale, sizeof scale);
        }
        break;
    case MOEBIT_SCALES_BF16:
    case MOEBIT_SCALES_F16: {
        const uint16_t *words =
            (const uint16_t *)run.plain.scales + run.row * run.plain.scale_stride + run.first;
        for (int64_t i = 0; i < run.blocks; i++)
            memcpy(run.scales + i * run.strip_rows * sizeof *words, words + i, sizeof *words);
        break;
    }
    case MOEBIT_SCALES_NONE:
        break;
    }
    return (scale_integers){0, 0};
}

static void pack_scales(const packing *job, int64_t row, int64_t chunk, fp4_row *known,
                        uint8_t *strip)
{
    const moebit_strip_layout *layout = &job->layout;
    const moebit_chunk_place place = moebit_chunk_at(layout, chunk);
    const int64_t lane = row % layout->rows;
    const scale_run run = {*job->plain,
                           row,
                           chunk * MOEBIT_CHUNK >> layout->block_shift,
                           ((place.count - 1) >> layout->block_shift) + 1,
                           layout->rows,
                           strip + place.scales + lane * layout->scale_bytes,
                           word_at(job, strip + place.codes, 0, lane)};
    const scale_integers seen = pack_scale_run(run, known->base);
    if (!moebit_is_fp4(job->plain->format))
        return;
    const moebit_scale_range range = moebit_measure_scales(seen.all, seen.largest, &known->unit);
    moebit_chunk_header *header = (moebit_chunk_header *)(strip + place.header);
    known->odd = known->odd || seen.largest == moebit_scale_integer(MOEBIT_NAN_SCALE);
    header->units[lane] = (uint8_t)range.unit;
    header->odd_rows |= (uint64_t)known->odd << lane;
    header->spread = (uint8_t)moebit_most(header->spread, range.spread);
    header->reach = (uint8_t)moebit_most(header->reach, range.reach);
    if (moebit_is_mx(job->plain->format))
        header->units[job->layout.rows + lane] = (uint8_t)known->base;
}

/* Into a strip of zeros. */
static void pack_row(const packing *job, int64_t row, uint8_t *strip)
{
    fp4_row known = {.unit = MOEBIT_TOP_UNIT};
    if (job->plain->format == MOEBIT_FORMAT_MXFP4) {
        known.base = moebit_mxfp4_base(row_codes(job, row), moebit_scale_byte(job->plain, row, 0),
                                       job->layout.depth);
        known.odd = known.base == 0;
    }
    for (int64_t chunk = 0; chunk < moebit_chunk_count(job->layout.depth); chunk++) {
        pack_codes(job, row, chunk, strip);
        if (job->layout.scale_bytes > 0)
            pack_scales(job, row, chunk, &known, strip);
    }
}

static void pack_rows(const void *work, int64_t index, int32_t thread)
{
    (void)thread;
    const packing *job = work;
    const moebit_matrices *matrices = job->matrices;
    const int64_t end = moebit_least((index + 1) * TASK_ROWS, matrices->rows);
    for (int64_t first = index * TASK_ROWS; first < end; first += job->layout.rows) {
        uint8_t *strip = (uint8_t *)matrices->packed +
                         moebit_strip_offset(&job->layout, matrices, job->expert, first);
        memset(strip, 0, (size_t)job->layout.strip_bytes);
        for (int64_t row = first; row < moebit_least(first + job->layout.rows, end); row++)
            pack_row(job, row, strip);
        job->kernels->measure_strip(matrices, strip);
    }
}

void moebit_cpu_pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
                     const moebit_operand *plain)
{
    const packing job = {matrices, expert, plain, moebit_cpu_kernels_of(context),
                         layout_of(context, matrices)};
    moebit_cpu_parallel(context, moebit_ceil_div(matrices->rows, TASK_ROWS), pack_rows, &job);
}

const moebit_cpu_packing moebit_cpu_strips = {strips_bytes, moebit_cpu_pack};
