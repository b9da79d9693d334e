/* Shared experts that are kept apart, their gate, latent projections and each expert's own norm,
 * against the oracle's operations put together by hand. */
#include "tests/oracle/oracle.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <math.h>
#include <string.h>

enum {
    CHOSEN = 2
}; /* the expert of a test layer that serves as a single one */

static const format_pair bf16 = {MOEBIT_FORMAT_BF16, MOEBIT_FORMAT_BF16, false};

static moebit_weights *one_expert(layer l)
{
    static const int32_t keep[] = {CHOSEN};
    moebit_weights *weights = NULL;
    l.weights.keep = keep, l.weights.keep_count = 1;
    assert_ok(moebit_weights_create(context, &l.weights, &weights));
    return weights;
}

static layer by_oracle(layer l, const char *numerics)
{
    l = with_layer_outputs(l, numerics);
    oracle_moe(&l.weights, &l.moe);
    return l;
}

/* Every token goes to the chosen expert alone. */
static layer dense(layer l, moebit_tensor x, moebit_tensor gate)
{
    l.moe.x = x;
    for (int64_t token = 0; token < LAYER_TOKENS; token++)
        for (int slot = 0; slot < LAYER_TOP_K; slot++) {
            set(l.moe.topk_ids, token, slot, slot ? -1 : CHOSEN);
            set(l.moe.topk_weights, token, slot, gate.dtype ? get(gate, token, 0) : 1);
        }
    return l;
}

static moebit_tensor product(moebit_tensor a, moebit_tensor b, const char *numerics)
{
    moebit_dot_args dot;
    moebit_dot_defaults(&dot, sizeof dot);
    dot.numerics = numerics_of(numerics);
    dot.a_format = dot.b_format = MOEBIT_FORMAT_BF16;
    dot.a = a, dot.b = b, dot.d = new_matrix(MOEBIT_DTYPE_F32, rows_of(a), rows_of(b));
    oracle_dot(&dot);
    return dot.d;
}

static moebit_tensor gate_of(moebit_tensor x, moebit_tensor weight, const char *numerics)
{
    moebit_tensor gate = converted(product(x, weight, numerics), MOEBIT_DTYPE_BF16);
    for (int64_t token = 0; token < rows_of(x); token++)
        set(gate, token, 0, 1 / (1 + oracle_function(MOEBIT_FUNCTION_EXP, -get(gate, token, 0))));
    return gate;
}

static moebit_tensor sum_of(moebit_tensor a, moebit_tensor b)
{
    moebit_tensor sum = new_like(a);
    for (int64_t i = 0; i < rows_of(a) * cols_of(a); i++)
        set(sum, 0, i, get(a, 0, i) + get(b, 0, i));
    return sum;
}

static moebit_tensor normalized(moebit_tensor x, moebit_tensor weight, float eps)
{
    moebit_norm_args norm;
    moebit_norm_defaults(&norm, sizeof norm);
    norm.numerics = numerics_of("");
    norm.x = x, norm.weight = weight, norm.eps = eps, norm.y = new_like(x);
    oracle_norm(&norm);
    return norm.y;
}

/* Also in place, and in chunks. */
static void assert_gives(layer l, const char *numerics, moebit_tensor want)
{
    l.moe.numerics = numerics_of(numerics);
    l.moe.y = new_like(want);
    run_in_place(&l);
    assert_same("y", l.moe.y, want);
    l.moe.chunk_tokens = 2;
    l.moe.y = l.moe.x = converted(l.moe.x, MOEBIT_DTYPE_BF16);
    run_in_place(&l);
    assert_same("y over x", l.moe.y, want);
}

TEST(a_shared_expert_has_its_own_format_width_activation_and_gate)
{
    for (int pair = 0; pair < FORMAT_PAIRS; pair++) {
        const char *numerics = pair % 2 ? "accumulate=sm90" : "";
        describe("pair %d", pair);
        layer l = new_sized_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU, 128, 32);
        layer shared = new_sized_layer(format_pairs[pair], NTH_CHOICE(activation, pair), 128, 128);
        moebit_tensor routed = by_oracle(l, numerics).moe.y, gate = ABSENT, input = l.moe.x;
        if (pair % 4 == 1)
            input = l.moe.shared_input = normal(new_like(input), 1);
        if (pair % 3 == 1) {
            l.moe.shared_gate_weight = normal(new_matrix(MOEBIT_DTYPE_BF16, 1, 128), 0.1f);
            gate = gate_of(input, l.moe.shared_gate_weight, numerics);
        } else if (pair % 3 == 2) {
            gate = l.moe.shared_weights =
                uniform(new_matrix(MOEBIT_DTYPE_F32, LAYER_TOKENS, 1), 0, 1);
        }
        moebit_weights *apart = one_expert(shared);
        l.moe.shared = apart;
        assert_gives(l, numerics,
                     sum_of(routed, by_oracle(dense(shared, input, gate), numerics).moe.y));
        moebit_weights_destroy(context, apart);
    }
}

TEST(a_gate_weights_the_shared_slots)
{
    layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), as_routed = l;
    l.weights.num_shared_experts = 1;
    l.moe.shared_gate_weight = normal(new_matrix(MOEBIT_DTYPE_BF16, 1, hidden_size(&l)), 0.1f);
    moebit_tensor gate = gate_of(l.moe.x, l.moe.shared_gate_weight, "");
    for (int64_t token = 0; token < LAYER_TOKENS; token++) {
        set(l.moe.topk_ids, token, 0, 0), set(l.moe.topk_ids, token, 1, (float)(1 + token % 2));
        set(l.moe.topk_ids, token, 2, LAYER_EXPERTS - 1);
        set(l.moe.topk_weights, token, 2, get(gate, token, 0));
    }
    l.moe.topk_ids.row_stride = l.moe.topk_weights.row_stride = LAYER_TOP_K;
    l.moe.topk_ids.shape[1] = l.moe.topk_weights.shape[1] = 2;
    assert_gives(l, "", by_oracle(as_routed, "").moe.y);
}

static moebit_tensor matrix_of_chosen(moebit_tensor stack)
{
    return moebit_tensor_2d(slice(stack, CHOSEN, 1).data, stack.dtype, stack.shape[1],
                            stack.shape[2]);
}

TEST(latent_experts_lie_between_two_projections_and_their_norms)
{
    for (int norms = 0; norms < 4; norms++) {
        describe("norms %d", norms);
        layer l = new_sized_layer(format_pairs[0], MOEBIT_ACTIVATION_RELU2, 64, 32), inner = l;
        layer latent = new_sized_layer(bf16, MOEBIT_ACTIVATION_IDENTITY, 128, 64);
        layer shared = new_sized_layer(format_pairs[1], MOEBIT_ACTIVATION_SILU, 128, 128);
        latent.weights.w13_bias = latent.weights.w2_bias = ABSENT;
        l.moe.x = latent.moe.x;
        l.moe.latent_norm_eps = norms ? 0.25f : l.moe.latent_norm_eps;

        moebit_tensor z = converted(product(l.moe.x, matrix_of_chosen(latent.weights.w13), ""),
                                    MOEBIT_DTYPE_BF16);
        if (norms & 1)
            z = normalized(
                z, l.moe.latent_in_norm_weight = normal(new_vector(MOEBIT_DTYPE_F32, 64), 1),
                0.25f);
        inner.moe.x = z;
        z = by_oracle(inner, "").moe.y;
        if (norms & 2)
            z = normalized(
                z, l.moe.latent_out_norm_weight = normal(new_vector(MOEBIT_DTYPE_BF16, 64), 1),
                0.25f);
        moebit_tensor y =
            converted(product(z, matrix_of_chosen(latent.weights.w2), ""), MOEBIT_DTYPE_BF16);

        moebit_weights *projections = one_expert(latent), *apart = one_expert(shared);
        l.moe.latent = projections, l.moe.shared = apart;
        assert_gives(l, "", sum_of(y, by_oracle(dense(shared, l.moe.x, ABSENT), "").moe.y));
        moebit_weights_destroy(context, projections);
        moebit_weights_destroy(context, apart);
    }
}

TEST(each_expert_may_have_its_own_norm_weight)
{
    layer l = dense(new_layer(format_pairs[0], MOEBIT_ACTIVATION_RELU2), ABSENT, ABSENT);
    l.moe.x = normal(new_matrix(MOEBIT_DTYPE_BF16, LAYER_TOKENS, hidden_size(&l)), 1);
    moebit_tensor gains = normal(new_matrix(MOEBIT_DTYPE_BF16, LAYER_EXPERTS, hidden_size(&l)), 1);
    moebit_finalize_args own, common;
    moebit_finalize_defaults(&own, sizeof own);
    own.variant = MOEBIT_FINALIZE_EXPERT_NORM;
    common = own;
    common.norm_weight = slice(gains, CHOSEN, 1);
    l.moe.finalize = &common;
    moebit_tensor want = run_layer(l, "").moe.y;
    l.moe.finalize = &own;
    l.weights.expert_norm_weight = gains;
    assert_gives(l, "", want);
}

static void assert_refused(layer l, const char *why)
{
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &l.weights, &weights));
    l.moe.weights = weights;
    l.moe.y = new_like(l.moe.x);
    moebit_tensor before = converted(l.moe.y, l.moe.y.dtype);
    describe("%s", why);
    assert_int_equal(moebit_moe(context, &l.moe), MOEBIT_INVALID);
    assert_non_null(strstr(moebit_last_error(context), why));
    assert_same("y", l.moe.y, before);
    moebit_weights_destroy(context, weights);
}

#define REFUSES(change, why)      \
    do {                          \
        layer bad = l;            \
        change;                   \
        assert_refused(bad, why); \
    } while (0)

TEST(what_would_not_be_read_or_does_not_fit_is_refused)
{
    layer l = new_sized_layer(bf16, MOEBIT_ACTIVATION_SILU, 32, 32);
    moebit_weights *wide = one_expert(new_sized_layer(bf16, MOEBIT_ACTIVATION_IDENTITY, 64, 16));
    moebit_weights *gated = one_expert(l);
    moebit_tensor row = new_matrix(MOEBIT_DTYPE_F32, 1, 32);
    REFUSES(bad.moe.shared_gate_weight = row, "shared_gate_weight needs a shared expert");
    REFUSES(bad.moe.shared_input = l.moe.x, "shared_input");
    REFUSES(bad.moe.latent_out_norm_weight = row, "latent_out_norm_weight");
    REFUSES(bad.moe.latent_norm_eps = 1, "latent_norm_eps needs");
    REFUSES(bad.moe.shared = wide, "the shared weights have the hidden size 64");
    REFUSES(bad.moe.latent = wide, "project to 16 columns, but the experts take 32");
    REFUSES(bad.moe.latent = gated, "need the activation identity");
    REFUSES(bad.weights.expert_norm_weight = new_matrix(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 32),
            "needs the finalize_variant expert_norm");
    moebit_weights_destroy(context, wide);
    moebit_weights_destroy(context, gated);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_shared_expert_has_its_own_format_width_activation_and_gate),
        cmocka_unit_test(a_gate_weights_the_shared_slots),
        cmocka_unit_test(latent_experts_lie_between_two_projections_and_their_norms),
        cmocka_unit_test(each_expert_may_have_its_own_norm_weight),
        cmocka_unit_test(what_would_not_be_read_or_does_not_fit_is_refused),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
