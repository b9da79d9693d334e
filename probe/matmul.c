/* Whether cuBLASLt gives the exact product on inputs where every correct kernel must. */
#include "probe/recording.h"

#include "validate/generate/generator.h"

/* Several tiles of scales along each axis, none of them partial, and no two axes alike. */
#define A_ROWS 256
#define B_ROWS 384
#define SHAPE "1024,384,1,1"

static moebit_status generate(const probe_setup *setup, const probe_item *item, moebit_file *file,
                              moebit_error *error)
{
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = SHAPE;
    options.tokens = A_ROWS;
    options.seed = setup->seed;
    options.data = MOEBIT_DATA_STRICT;
    MOEBIT_PROPAGATE(probe_set_choice(file, "a_format", "format", item->format, error));
    MOEBIT_PROPAGATE(probe_set_choice(file, "b_format", "format", item->format, error));
    return moebit_case_generate(file, &options, error);
}

/* Replaces scales of 128 x 128 elements by ones of 1 x 128, from the same strict values. */
static moebit_status scale_rows(moebit_file *file, const char *name, int64_t rows,
                                moebit_random *random, moebit_tensor *scales, moebit_error *error)
{
    *scales = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, rows, moebit_tensor_cols(scales));
    MOEBIT_PROPAGATE(moebit_file_add(file, name, scales, error));
    for (int64_t i = 0; i < moebit_count_elements(scales); i++)
        ((float *)scales->data)[i] = (float)moebit_random_between(random, 1, 2);
    return MOEBIT_OK;
}

static moebit_status find_operands(const probe_setup *setup, const probe_item *item,
                                   moebit_file *file, moebit_dot_args *args, moebit_error *error)
{
    moebit_dot_defaults(args, sizeof *args);
    args->a_format = args->b_format = item->format;
    MOEBIT_PROPAGATE(moebit_file_view(file, "a", &args->a, error));
    MOEBIT_PROPAGATE(moebit_file_view(file, "a_scale", &args->a_scale, error));
    MOEBIT_PROPAGATE(moebit_file_view(file, "b", &args->b, error));
    MOEBIT_PROPAGATE(moebit_file_view(file, "b_scale", &args->b_scale, error));
    moebit_random random = moebit_random_seeded(setup->seed, 0);
    if (item->format == MOEBIT_FORMAT_FP8_BLOCK)
        MOEBIT_PROPAGATE(scale_rows(file, "a_scale", A_ROWS, &random, &args->a_scale, error));
    if (item->row_scales)
        MOEBIT_PROPAGATE(scale_rows(file, "b_scale", B_ROWS, &random, &args->b_scale, error));
    args->d = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, A_ROWS, B_ROWS);
    return moebit_file_add(file, "out.d", &args->d, error);
}

moebit_status probe_measure_matmul(const probe_setup *setup, const probe_item *item,
                                   probe_finding *finding, moebit_error *error)
{
    moebit_dot_args args;
    moebit_difference difference;
    MOEBIT_PROPAGATE(probe_start_recording(setup, item, "dot", finding, error));
    MOEBIT_PROPAGATE(generate(setup, item, finding->recording, error));
    MOEBIT_PROPAGATE(find_operands(setup, item, finding->recording, &args, error));
    MOEBIT_PROPAGATE(setup->device->matmul(setup->device, &args, error));
    MOEBIT_PROPAGATE(probe_replay(setup, finding->recording, &difference, finding->detail,
                                  sizeof finding->detail, error));
    finding->samples = moebit_count_elements(&args.d);
    finding->differing = difference.count;
    return MOEBIT_OK;
}
