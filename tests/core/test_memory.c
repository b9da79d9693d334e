/* Allocation: none after a reserve, and a clean status when one fails. */
#include "tests/support/allocations.h"
#include "tests/support/layer.h"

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
        long before = allocation_count();
        assert_int_equal(moebit_moe_reserve(runner, &l.moe), MOEBIT_OK);
        assert_true(allocation_count() > before);
        assert_untouched("y", l.moe.y);

        before = allocation_count();
        const int counts[] = {1, 0, 34, 2, 7, 17};
        for (int c = 0; c < COUNT(counts); c++) {
            moebit_moe_args fewer = first_tokens(l.moe, counts[c]);
            assert_int_equal(moebit_moe(runner, &fewer), MOEBIT_OK);
        }
        assert_int_equal(allocation_count(), before);
        moebit_context_destroy(runner);
        moebit_weights_destroy(context, weights);
    }
}

static layer wanted, tried;
static moebit_status status;

static void create_and_run(void)
{
    moebit_context *own = NULL;
    moebit_weights *weights = NULL;
    moebit_moe_args args = tried.moe;
    status = moebit_context_create(moebit_context_settings(context), &own, NULL);
    if (status == MOEBIT_OK)
        status = moebit_weights_create(own, &tried.weights, &weights);
    args.weights = weights;
    if (status == MOEBIT_OK)
        status = moebit_moe(own, &args);
    moebit_weights_destroy(own, weights);
    moebit_context_destroy(own);
}

static void check_run(bool refused)
{
    assert_int_equal(status, refused ? MOEBIT_OUT_OF_MEMORY : MOEBIT_OK);
    if (refused)
        assert_untouched("y", tried.moe.y);
    else
        assert_same_layer(tried, wanted);
    tried = with_layer_outputs(wanted, "");
}

TEST(every_failed_allocation_gives_a_status)
{
    wanted = run_layer(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), "");
    tried = with_layer_outputs(wanted, "");
    assert_true(fail_at_every_site((shortage){create_and_run, check_run, 0}) >= 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_run_allocates_after_a_reserve_for_more_tokens),
        cmocka_unit_test(every_failed_allocation_gives_a_status),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
