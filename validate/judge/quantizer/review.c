/* Finding the recipe that a quantizer follows, and saying where it leaves it. */
#include "validate/judge/quantizer/comparison.h"

#include "common/numerics/recipe_nvfp4.h"

#include <inttypes.h>
#include <string.h>

#define TEXT_BYTES 900

static bool is_power_of_two(double value)
{
    return frexp(value, &(int){0}) == 0.5;
}

moebit_block moebit_block_at(const moebit_comparison *pair, int64_t index)
{
    const moebit_blocks *stored = &pair->stored;
    int64_t cols = moebit_tensor_cols(&pair->x);
    moebit_block block = {index / pair->across, .first = index % pair->across * stored->block};
    block.count = moebit_least(stored->block, stored->cols - block.first);
    block.given = moebit_most(moebit_least(block.count, cols - block.first), 0);
    block.x = (const float *)pair->x.data + block.row * cols + moebit_least(block.first, cols);
    for (int64_t i = 0; i < block.given; i++)
        block.amax = fmaxf(block.amax, fabsf(block.x[i]));
    double scale = moebit_block_scale(stored, block.row, block.first);
    double decode = moebit_present(&stored->token_scale)
                        ? moebit_element_value(&stored->token_scale, block.row)
                        : 1.0 / pair->encode;
    block.step = scale * decode;
    block.is_exact = is_power_of_two(scale) && is_power_of_two(decode);
    return block;
}

/* The global scale that was stored, or else the one that the recipe used. */
static float find_encode_scale(const moebit_comparison *pair)
{
    moebit_judge_state *judge = pair->result->judge;
    const moebit_file *files[] = {pair->result->file, pair->run.results};
    for (int i = 0; i < 4 && pair->stored.format == MOEBIT_FORMAT_NVFP4; i++) {
        moebit_tensor scale = moebit_tensor_named(
            judge, files[i / 2], i % 2 ? "out.global_decode_scale" : "out.global_scale");
        if (scale.data)
            return (float)pow(moebit_element_value(&scale, 0), i % 2 ? -1 : 1);
    }
    return 1;
}

static void compare_block(moebit_comparison *pair, int64_t index)
{
    const moebit_blocks *stored = &pair->stored, *expected = &pair->expected;
    const float *ours = pair->run.values.data, *theirs = pair->result->actual.data;
    int64_t row = index / pair->across, first = index % pair->across * stored->block;
    int64_t place = moebit_block_of(stored, row, first);
    bool same_values = true, same_bytes = moebit_element_bits(&stored->scale, place) ==
                                          moebit_element_bits(&expected->scale, place);
    for (int64_t col = first; col < moebit_least(first + stored->block, stored->cols); col++) {
        int64_t at = row * stored->cols + col;
        same_values &= ours[at] == theirs[at] || !(isfinite(ours[at]) || isfinite(theirs[at]));
        same_bytes &= moebit_code_at(stored, row, col) == moebit_code_at(expected, row, col);
    }
    pair->other_bytes += !same_bytes;
    if (same_values)
        return;
    moebit_block block = moebit_block_at(pair, index);
    bool wrong_scale = !moebit_scale_fits(pair, &block);
    bool wrong_elements = moebit_first_wrong_element(pair, &block) >= 0;
    pair->faults[index] = (uint8_t)((wrong_scale ? MOEBIT_WRONG_SCALE : 0) |
                                    (wrong_elements ? MOEBIT_WRONG_ELEMENTS : 0));
    pair->wrong_scales += wrong_scale;
    pair->wrong_elements += wrong_elements;
}

/* Keeps the comparison under these numerics in `best`, if it has none or this one is better. */
static void compare_under(moebit_comparison *best, const moebit_numerics *numerics)
{
    moebit_comparison fresh = {best->result, best->x, best->stored, .numerics = *numerics,
                               .across = best->across};
    int64_t blocks = fresh.stored.rows * fresh.across;
    if (best->faults && best->other_bytes == 0)
        return;
    if (moebit_recompute(fresh.result, &(moebit_hypothesis){.numerics = *numerics}, &fresh.run)) {
        fresh.expected = moebit_result_blocks(fresh.result, fresh.run.results);
        fresh.encode = find_encode_scale(&fresh);
        fresh.faults = moebit_pool_take(fresh.result->judge, &fresh.run.pool, blocks, 1);
    }
    int64_t most = best->faults ? best->wrong_scales : blocks;
    for (int64_t index = 0; fresh.faults && index < blocks && fresh.wrong_scales <= most; index++)
        compare_block(&fresh, index);
    bool better = !best->faults || (fresh.wrong_scales != most ? fresh.wrong_scales < most
                                    : fresh.wrong_elements != best->wrong_elements
                                        ? fresh.wrong_elements < best->wrong_elements
                                        : fresh.other_bytes < best->other_bytes);
    best->others += fresh.faults && best->faults && fresh.wrong_scales == most;
    fresh.others = fresh.wrong_scales == most ? best->others : 0;
    if (!fresh.faults || !better) {
        moebit_recomputation_release(&fresh.run);
        return;
    }
    moebit_recomputation_release(&best->run);
    *best = fresh;
}

static void compare_under_each(moebit_comparison *best, moebit_numerics numerics, uint32_t recipes)
{
    for (int recipe = 1; recipes >> recipe; recipe++) {
        numerics.recipe = (moebit_recipe)recipe;
        if (recipes >> recipe & 1)
            compare_under(best, &numerics);
    }
}

static void say_scale(const moebit_blocks *blocks, const moebit_block *block, char *text)
{
    double scale = moebit_block_scale(blocks, block->row, block->first);
    if (moebit_is_float(blocks->scale.dtype))
        moebit_append(text, TEXT_BYTES, "%.9g", scale);
    else
        moebit_append(text, TEXT_BYTES, "byte %d (%.4g)",
                      (int)moebit_element_bits(&blocks->scale,
                                               moebit_block_of(blocks, block->row, block->first)),
                      scale);
    if (moebit_present(&blocks->token_scale))
        moebit_append(text, TEXT_BYTES, " times %.9g",
                      moebit_element_value(&blocks->token_scale, block->row));
}

/* The first block with this fault, and in it the element that shows it. */
static void say_example(const moebit_comparison *pair, int fault, char *text)
{
    const moebit_blocks *stored = &pair->stored;
    int64_t index = 0, at = 0;
    while (!(pair->faults[index] & fault))
        index++;
    moebit_block block = moebit_block_at(pair, index);
    for (int64_t i = 0; i < block.given; i++)
        at = fabsf(block.x[i]) > fabsf(block.x[at]) ? i : at;
    if (fault == MOEBIT_WRONG_ELEMENTS)
        at = moebit_first_wrong_element(pair, &block);
    float x = at < block.given ? block.x[at] : 0;
    uint32_t code = moebit_code_at(stored, block.row, block.first + at);
    uint32_t right = fault == MOEBIT_WRONG_ELEMENTS && isfinite(x / block.step)
                         ? moebit_nearest_code(stored, x / block.step)
                         : moebit_code_at(&pair->expected, block.row, block.first + at);
    moebit_append(text, TEXT_BYTES, " (row %" PRId64 ", block %" PRId64 ", maximum %.9g: scale ",
                  block.row, block.first / stored->block, (double)block.amax);
    say_scale(stored, &block, text);
    moebit_append(text, TEXT_BYTES, ", expected ");
    say_scale(&pair->expected, &block, text);
    moebit_append(text, TEXT_BYTES,
                  "; the input %.9g in column %" PRId64 " has code 0x%x (%g), expected 0x%x (%g))",
                  (double)x, block.first + at, code, (double)moebit_code_value(stored, code), right,
                  (double)moebit_code_value(stored, right));
}

static const char *describe(const moebit_comparison *pair, bool stated)
{
    char text[TEXT_BYTES] = "";
    char recipe[64] = "";
    moebit_append(recipe, sizeof recipe, "%s",
                  moebit_choice_name("recipe", (int)pair->numerics.recipe));
    if (pair->others)
        moebit_append(recipe, sizeof recipe, " (or %d other%s)", pair->others,
                      pair->others > 1 ? "s" : "");
    int64_t blocks = pair->stored.rows * pair->across;
    if (pair->wrong_scales) {
        moebit_append(text, TEXT_BYTES, "the scales of %" PRId64 " of %" PRId64 " blocks %s %s",
                      pair->wrong_scales, blocks,
                      stated ? "do not follow the stated recipe"
                             : "follow no recipe; the nearest is",
                      recipe);
        say_example(pair, MOEBIT_WRONG_SCALE, text);
    } else {
        moebit_append(text, TEXT_BYTES, "the scales follow the recipe %s", recipe);
    }
    if (pair->wrong_elements) {
        moebit_append(text, TEXT_BYTES,
                      "; in %" PRId64 " of %" PRId64
                      " blocks an element is not the nearest for the stored scale",
                      pair->wrong_elements, blocks);
        say_example(pair, MOEBIT_WRONG_ELEMENTS, text);
    } else {
        moebit_append(text, TEXT_BYTES, "; every element is the nearest for its stored scale");
    }
    return moebit_report_text(pair->result->judge, "%s", text);
}

static void name_other_recipe(const moebit_comparison *pair, uint32_t recipes,
                              moebit_review *review)
{
    moebit_comparison other = {pair->result, pair->x, pair->stored, .across = pair->across};
    compare_under_each(&other, pair->numerics, recipes);
    if (other.faults && other.wrong_scales == 0)
        moebit_add_cause(
            review, "B6",
            moebit_report_text(pair->result->judge,
                               "the scales follow the recipe %s, not the stated one",
                               moebit_choice_name("recipe", (int)other.numerics.recipe)));
    moebit_recomputation_release(&other.run);
}

/* Whether the stated numerics fit as well without naming a recipe. */
static bool is_own_recipe(const moebit_comparison *best, const moebit_numerics *stated)
{
    moebit_comparison own = {best->result, best->x, best->stored, .across = best->across};
    compare_under(&own, stated);
    moebit_recomputation_release(&own.run);
    return own.faults && own.wrong_scales == best->wrong_scales &&
           own.wrong_elements == best->wrong_elements && own.other_bytes == best->other_bytes;
}

bool moebit_review_quantizer(const moebit_stage_result *result, const moebit_numerics *stated,
                             moebit_review *review)
{
    moebit_judge_state *judge = result->judge;
    moebit_format format = moebit_result_format(result);
    if (judge->layer || result->last != MOEBIT_STEP_QUANTIZE || !moebit_is_quantized(format) ||
        !(moebit_is_fp4(format) || moebit_element_of(format) == MOEBIT_ELEMENT_E4M3) ||
        moebit_nvfp4_is_4over6(stated->recipe))
        return false;
    moebit_comparison best = {
        result,
        moebit_widened(judge, &judge->pool, moebit_tensor_named(judge, result->inputs, "x")),
        .stored = moebit_result_blocks(result, result->file)};
    if (!best.x.data || !best.stored.scale.data)
        return false;
    best.across = moebit_parts(best.stored.cols, best.stored.block);
    uint32_t recipes =
        moebit_recipes_of(format) & ~(MOEBIT_BIT(MOEBIT_RECIPE_FLASHINFER_4OVER6) |
                                      MOEBIT_BIT(MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6));
    uint32_t allowed = stated->recipe ? MOEBIT_BIT(stated->recipe) : recipes;
    compare_under_each(&best, *stated, allowed);
    if (!best.faults)
        return false;

    *review = (moebit_review){.numerics = is_own_recipe(&best, stated) ? *stated : best.numerics};
    review->wrong = moebit_pool_take(judge, &judge->pool, best.stored.rows, sizeof(bool));
    for (int64_t row = 0; review->wrong && row < best.stored.rows; row++) {
        for (int64_t index = row * best.across; index < (row + 1) * best.across; index++)
            review->wrong[row] |= best.faults[index] != 0;
        review->wrong_rows += review->wrong[row];
    }
    review->detail = describe(&best, stated->recipe != 0);
    if (best.wrong_scales && stated->recipe)
        name_other_recipe(&best, recipes, review);
    if (best.wrong_scales && review->cause_count == 0)
        moebit_name_scale_fault(&best, allowed, review);
    /* What becomes of the elements under a scale that overflowed is no second fault. */
    if (best.wrong_elements && !(review->cause_count && strcmp(review->causes[0].id, "B7") == 0))
        moebit_name_element_faults(&best, review);
    moebit_recomputation_release(&best.run);
    return moebit_judge_ok(judge);
}
