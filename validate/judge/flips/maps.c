/* Carrying small changes of a row through a norm or a projection, forwards and back. */
#include "validate/judge/flips/flips.h"
#include "validate/judge/flips/parts.h"

#include <math.h>
#include <string.h>

#define STEPS 24 /* of conjugate gradients; what they leave is taken up by the next pull */

static float gain_of(const moebit_row_map *map, int64_t col)
{
    return map->gains ? map->gains[col] : 1;
}

/* Adds `factor` times the image of `values`, which it spoils. */
static void add_image(const moebit_row_map *map, float factor, float *values, float *sum)
{
    for (int64_t i = 0; i < map->from; i++)
        values[i] *= factor * gain_of(map, i);
    for (int64_t i = 0; i < map->to; i++)
        sum[i] += map->matrix ? moebit_dot_floats(map->matrix + i * map->from, values, map->from)
                              : values[i];
}

/* Lasts until the map is used again. */
static const float *image_of(const moebit_row_map *map, int64_t row, float factor)
{
    float *image = memset(map->work + map->from, 0, (size_t)map->to * sizeof(float));
    memcpy(map->work, map->source + row * map->from, (size_t)map->from * sizeof(float));
    add_image(map, factor, map->work, image);
    return image;
}

bool moebit_map_fit(moebit_judge_state *judge, moebit_row_map *map, const float *target,
                    int64_t rows)
{
    map->work = moebit_pool_take(judge, &judge->pool, 3 * map->from + map->to, sizeof(float));
    map->sizes = moebit_pool_take(judge, &judge->pool, map->from, sizeof(float));
    map->factors = moebit_pool_take(judge, &judge->pool, rows, sizeof(float));
    if (!map->factors || !map->source || !target)
        return false;
    for (int64_t row = 0; map->matrix && row < map->to; row++)
        for (int64_t i = 0; i < map->from; i++)
            map->sizes[i] += powf(map->matrix[row * map->from + i], 2);
    for (int64_t row = 0; row < rows; row++) {
        const float *image = image_of(map, row, 1);
        float factor = moebit_dot_floats(image, target + row * map->to, map->to) /
                       moebit_dot_floats(image, image, map->to);
        map->factors[row] = isfinite(factor) ? factor : 0;
    }
    return true;
}

double moebit_map_size(const moebit_row_map *map, int64_t row)
{
    const float *image = image_of(map, row, map->factors[row]);
    return sqrtf(moebit_dot_floats(image, image, map->to));
}

void moebit_map_push(const moebit_row_map *map, int64_t row, const float *of_source, float *change)
{
    const float *source = map->source + row * map->from;
    double before = 0, after = 0;
    for (int64_t i = 0; map->normalizes && i < map->from; i++) {
        before += pow(source[i], 2);
        after += pow((double)source[i] + of_source[i], 2);
    }
    const double shrunk = after > 0 ? sqrt(before / after) : 1;
    for (int64_t i = 0; i < map->from; i++)
        map->work[i] = (float)(shrunk * of_source[i] + (shrunk - 1) * source[i]);
    add_image(map, map->factors[row], map->work, change);
}

/* Adds `factor` times the transposed matrix's product with `values`. */
static void add_transposed(const moebit_row_map *map, float factor, const float *values, float *sum)
{
    for (int64_t row = 0; row < map->to; row++)
        for (int64_t i = 0; i < map->from; i++)
            sum[i] += factor * values[row] * map->matrix[row * map->from + i];
}

/* Least squares, by conjugate gradients with the columns scaled to one size. */
static void solve(const moebit_row_map *map, const float *wanted, float *solution)
{
    const int64_t count = map->from;
    float *slope = map->work, *scaled = slope + count, *way = scaled + count, *image = way + count;
    memset(map->work, 0, (size_t)(3 * count) * sizeof(float));
    memset(solution, 0, (size_t)count * sizeof(float));
    add_transposed(map, 1, wanted, slope);
    float last = INFINITY;
    for (int step = 0; step < STEPS; step++) {
        for (int64_t i = 0; i < count; i++)
            scaled[i] = map->sizes[i] > 0 ? slope[i] / map->sizes[i] : 0;
        const float steepness = moebit_dot_floats(slope, scaled, count);
        for (int64_t i = 0; i < count; i++)
            way[i] = scaled[i] + steepness / last * way[i];
        for (int64_t row = 0; row < map->to; row++)
            image[row] = moebit_dot_floats(map->matrix + row * count, way, count);
        const float length = steepness / moebit_dot_floats(image, image, map->to);
        if (!isnormal(length))
            return;
        for (int64_t i = 0; i < count; i++)
            solution[i] += length * way[i];
        add_transposed(map, -length, image, slope);
        last = steepness;
    }
}

void moebit_map_pull(const moebit_row_map *map, int64_t row, const float *change, float *of_source)
{
    if (map->matrix)
        solve(map, change, of_source);
    for (int64_t i = 0; i < map->from; i++) {
        float value = (map->matrix ? of_source : change)[i] / (map->factors[row] * gain_of(map, i));
        of_source[i] = isfinite(value) ? value : 0;
    }
}
