/* Allocation: none after a reserve, and a clean status when one fails. The linker sends the
 * library's calls through the wrappers below. */
#include "tests/support/layer.h"

static long allocations;
static long failing = -1; /* the allocation to refuse */

static bool refuses(void)
{
    return allocations++ == failing;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */
#define WRAP(type, name, parameters, arguments, refusal)      \
    type __real_##name parameters;                            \
    type __wrap_##name parameters;                            \
    type __wrap_##name parameters                             \
    {                                                         \
        return refuses() ? refusal : __real_##name arguments; \
    }
WRAP(void *, malloc, (size_t bytes), (bytes), NULL)
WRAP(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL)
WRAP(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL)
WRAP(void *, aligned_alloc, (size_t step, size_t bytes), (step, bytes), NULL)
WRAP(int, posix_memalign, (void **to, size_t step, size_t bytes), (to, step, bytes), 1)
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */

static moebit_context *context_like_the_groups(void)
{
    return new_context(moebit_context_settings(context)->backend, MOEBIT_ISA_AUTO, 2);
}

static moebit_moe_args first_tokens(moebit_moe_args args, int64_t count)
{
    moebit_tensor *tensors[] = {&args.x, &args.y, &args.topk_ids, &args.topk_weights};
    for (int i = 0; i < COUNT(tensors); i++)
        *tensors[i] = slice(*tensors[i], 0, count);
    return args;
}

TEST(no_run_allocates_after_a_reserve_for_more_tokens)
{
    for (int i = 0; i < 2 * FORMAT_PAIRS; i++) {
        layer l = with_tokens(new_layer(format_pairs[i / 2], MOEBIT_ACTIVATION_SILU), 34);
        l.moe.numerics = numerics_of(i % 2 ? "hopper" : "exact");
        l.moe.y = new_like(l.moe.x);
        moebit_weights *weights = NULL;
        assert_ok(moebit_weights_create(context, &l.weights, &weights));
        l.moe.weights = weights;
        moebit_context *runner = context_like_the_groups();
        long before = allocations;
        assert_int_equal(moebit_moe_reserve(runner, &l.moe), MOEBIT_OK);
        assert_true(allocations > before);
        assert_untouched("y", l.moe.y);

        before = allocations;
        const int counts[] = {1, 0, 34, 2, 7, 17};
        for (int c = 0; c < COUNT(counts); c++) {
            moebit_moe_args fewer = first_tokens(l.moe, counts[c]);
            assert_int_equal(moebit_moe(runner, &fewer), MOEBIT_OK);
        }
        assert_int_equal(allocations, before);
        moebit_context_destroy(runner);
        moebit_weights_destroy(context, weights);
    }
}

static moebit_status create_and_run(const layer *l)
{
    moebit_context *own = NULL;
    moebit_weights *weights = NULL;
    moebit_moe_args args = l->moe;
    moebit_status status = moebit_context_create(moebit_context_settings(context), &own, NULL);
    if (status == MOEBIT_OK)
        status = moebit_weights_create(own, &l->weights, &weights);
    args.weights = weights;
    if (status == MOEBIT_OK)
        status = moebit_moe(own, &args);
    moebit_weights_destroy(own, weights);
    moebit_context_destroy(own);
    return status;
}

TEST(every_failed_allocation_gives_a_status)
{
    layer want = run_layer(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), "");
    layer l = with_layer_outputs(want, "");
    for (long nth = 0;; nth++) {
        describe("allocation %ld", nth);
        failing = allocations + nth;
        moebit_status status = create_and_run(&l);
        bool refused = allocations > failing;
        failing = -1;
        assert_int_equal(status, refused ? MOEBIT_OUT_OF_MEMORY : MOEBIT_OK);
        if (!refused) {
            assert_true(nth >= 3);
            break;
        }
        assert_untouched("y", l.moe.y);
    }
    assert_same_layer(l, want);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_run_allocates_after_a_reserve_for_more_tokens),
        cmocka_unit_test(every_failed_allocation_gives_a_status),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
