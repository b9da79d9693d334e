/* The numbers that a checkpoint's global and input scales are folded into. All scales here are
 * decode multipliers: a sum of GEMM1 is worth a13 x the weights' global scale, and one of GEMM2
 * a2 x that. */
#include "common/options/scale_terms.h"
#include "validate/checkpoint/compare.h"

#include <math.h>
#include <stdio.h>

#define CHOICES 6

typedef struct named {
    const char *name;
    const moebit_tensor *tensor;
    bool encodes;
} named;

#define NAMED(field, encodes) ((named){#field, &f->weights->field, encodes})

typedef struct folding {
    moebit_comparison *c;
    const moebit_weights_args *weights;
    bool fixed;                 /* the activations have static scales */
    bool calibrated;            /* and the checkpoint has them */
    double choices[2][CHOICES]; /* for a13 and a2; 0 where there is none. The last is an expert's
                                   own */
    double a13;
    int32_t slot, expert;
} folding;

typedef struct guess {
    double value;
    const char *id, *text;
} guess;

static double given(const folding *f, named n, int half)
{
    double value = moebit_present(n.tensor) ? moebit_slot_value(f->c, n.tensor, f->slot, half) : 1;
    return n.encodes ? 1 / value : value;
}

static double global_scale(const folding *f, int32_t expert, moebit_part part)
{
    const moebit_stored_layer *layer = &f->c->layer;
    const moebit_linear *linear =
        &layer->experts[expert].parts[part < layer->first_part ? layer->first_part : part];
    bool has = moebit_has_global_scale(f->weights->format);
    return has ? moebit_stored_scale(linear, MOEBIT_ROLE_GLOBAL_SCALE, false) : 1;
}

static void expect(folding *f, named n, const char *what, double got, double wanted,
                   const guess *guesses, size_t count)
{
    if (moebit_near(got, wanted))
        return;
    guess cause = {0, "", ""};
    for (size_t i = count; i-- > 0;)
        cause = moebit_near(got, guesses[i].value) ? guesses[i] : cause;
    if (!isfinite(got) || got == 0)
        cause = (guess){0, "S5", ", as when a scale of 0 is inverted"};
    moebit_defect_add(&f->c->defects, cause.id, n.name, f->expert, "%s %s %.9g, not %.9g%s", what,
                      moebit_present(n.tensor) ? "is" : "is absent and so",
                      n.encodes ? 1 / got : got, n.encodes ? 1 / wanted : wanted, cause.text);
}

/* The value must be `factor`, which holds the input scales, times the part's global scale. */
static void expect_alpha(folding *f, named n, moebit_part part, double factor, double partial)
{
    static const char *const names[] = {"the gate's", "up's", "down's"};
    double own = global_scale(f, f->expert, part);
    double other = part == MOEBIT_PART_DOWN ? own : global_scale(f, f->expert, 1 - part);
    double unshifted = global_scale(f, f->slot < f->c->layer.routed ? f->slot : f->expert, part);
    bool is_up = part == MOEBIT_PART_UP;
    const guess guesses[] = {
        {factor * other,
         is_up         ? "S1"
         : other > own ? "S2"
                       : "L1",
         is_up ? "; it has the gate's global scale" : "; it has up's global scale"},
        {own, "S3", "; the input scale is left out"},
        {partial * own, "S3", "; the intermediate's input scale is left out"},
        {factor, "S4", "; the global scale is left out"},
        {factor / own, "S4", "; the global scale is inverted"},
        {own / factor, "S4", "; the input scale is inverted"},
        {1 / (factor * own), "S4", "; it is inverted"},
        {factor * unshifted, "D1", "; the global scale was taken at the local index"},
    };
    expect(f, n, names[part], given(f, n, is_up), factor * own, guesses,
           sizeof guesses / sizeof *guesses);
}

static bool is_choice(const folding *f, int gemm, double scale)
{
    for (int i = 0; i < CHOICES; i++)
        if (f->choices[gemm][i] && moebit_near(scale, f->choices[gemm][i]))
            return true;
    return false;
}

static void expect_input_scale(folding *f, named n, int gemm, double got)
{
    if (!f->calibrated ? isfinite(got) && got > 0 : is_choice(f, gemm, got))
        return;
    double widest = f->calibrated ? f->choices[gemm][0] : 1;
    const guess guesses[] = {
        {is_choice(f, gemm, 1 / got) ? got : NAN, "S4", "; it is inverted"},
        {1, "S3", "; the checkpoint's input scales are left out"},
        {got > f->choices[gemm][3] ? got : NAN, "S6", "; its range is wider than any expert's"},
    };
    expect(f, n, "the scale", got, widest, guesses, sizeof guesses / sizeof *guesses);
}

static void go_to(folding *f, int32_t slot)
{
    f->slot = slot;
    f->expert = f->c->experts[slot];
    for (int gemm = 0; gemm < 2 && f->expert >= 0; gemm++)
        f->choices[gemm][CHOICES - 1] = moebit_widest_input_scale(
            &f->c->layer.experts[f->expert], 1, moebit_parts_of_gemm(&f->c->layer, gemm), false);
}

/* The widest scale of the case's experts or of all, with or without the shared ones. */
static void list_choices(folding *f)
{
    const moebit_stored_layer *layer = &f->c->layer;
    for (int32_t slot = 0; slot < f->c->slots; slot++) {
        go_to(f, slot);
        for (int i = 0; i < 4 && f->expert >= 0; i++)
            if (i % 2 == 0 || f->expert < layer->routed)
                f->choices[i / 2][i % 2] =
                    fmax(f->choices[i / 2][i % 2], f->choices[i / 2][CHOICES - 1]);
    }
    for (int i = 0; i < 4; i++)
        f->choices[i / 2][2 + i % 2] =
            moebit_widest_input_scale(layer->experts, layer->routed + i % 2 * layer->shared,
                                      moebit_parts_of_gemm(layer, i / 2), false);
    f->calibrated = f->choices[0][0] && f->choices[1][0] &&
                    moebit_native_act_format(layer, &layer->experts[0].parts[MOEBIT_PART_UP]) ==
                        f->weights->act_format;
}

static void compare_stored_terms(folding *f)
{
    bool encodes = f->weights->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
    const moebit_stored_expert *stored = &f->c->layer.experts[f->expert];
    for (moebit_part part = f->c->layer.first_part; part < MOEBIT_PART_COUNT; part++) {
        int gemm = part == MOEBIT_PART_DOWN;
        expect_alpha(f, gemm ? NAMED(w2_global_scale, encodes) : NAMED(w13_global_scale, encodes),
                     part, 1, 1);
        named input = gemm ? NAMED(w2_input_scale, encodes) : NAMED(w13_input_scale, encodes);
        double got = given(f, input, part == MOEBIT_PART_UP);
        double own = moebit_stored_scale(&stored->parts[part], MOEBIT_ROLE_INPUT_SCALE, false);
        if (f->fixed && !moebit_near(got, own))
            expect_input_scale(f, input, gemm, got);
    }
}

/* Without fc1_input_scale, the tokens' scale is the choice that most alphas agree with. Tokens may
 * also be encoded with 1, as they are beside an intermediate's scale for each expert. */
static void settle_token_scale(folding *f, named gate)
{
    named stated = NAMED(fc1_input_scale, true);
    bool is_stated = moebit_present(stated.tensor);
    int64_t votes[CHOICES] = {0};
    int best = 0;
    f->choices[0][4] = is_stated || f->weights->scale_terms == MOEBIT_SCALE_TERMS_CUTEDSL;
    for (int32_t slot = 0; slot < f->c->slots && !is_stated; slot++) {
        go_to(f, slot);
        double implied =
            f->expert < 0 ? NAN : given(f, gate, 0) / global_scale(f, f->expert, MOEBIT_PART_GATE);
        if (!f->calibrated && !votes[0] && implied > 0)
            f->choices[0][0] = implied;
        for (int i = 0; i < CHOICES - 1; i++)
            if (f->choices[0][i] && moebit_near(implied, f->choices[0][i]) &&
                ++votes[i] > votes[best])
                best = i;
    }
    f->slot = 0;
    f->expert = -1;
    f->choices[0][CHOICES - 1] = 0;
    f->a13 = is_stated ? given(f, stated, 0) : f->choices[0][best];
    if (is_stated)
        expect_input_scale(f, stated, 0, f->a13);
}

/* Gives a2. TRT-LLM's terms do not state it, so it is the choice that fits. */
static double compare_folded_terms(folding *f)
{
    double a2 = 1, a13 = f->a13;
    if (f->weights->scale_terms != MOEBIT_SCALE_TERMS_TRTLLM) {
        if (f->fixed) {
            a2 = given(f, NAMED(fc2_input_scale, true), 0);
            expect_input_scale(f, NAMED(fc2_input_scale, true), 1, a2);
        }
        for (moebit_part part = f->c->layer.first_part; part < MOEBIT_PART_DOWN; part++)
            expect_alpha(f, NAMED(w1_alpha, false), part, a13, a13);
        expect_alpha(f, NAMED(w2_alpha, false), MOEBIT_PART_DOWN, a2, a2);
        return a2;
    }
    named up = NAMED(output1_scale_scalar, false), down = NAMED(output2_scale_scalar, false);
    bool linear = f->c->layer.first_part == MOEBIT_PART_GATE;
    double by_down = given(f, down, 0) / global_scale(f, f->expert, MOEBIT_PART_DOWN);
    double by_up =
        (linear ? a13 * global_scale(f, f->expert, MOEBIT_PART_UP) : 1) / given(f, up, 0);
    if (f->fixed)
        a2 = !f->calibrated || is_choice(f, 1, by_down) ? by_down
             : is_choice(f, 1, by_up)                   ? by_up
                                                        : f->choices[1][0];
    expect_alpha(f, NAMED(output1_scale_gate_scalar, false), MOEBIT_PART_GATE, a13, a13);
    if (linear)
        expect_alpha(f, up, MOEBIT_PART_UP, a13 / a2, a13);
    else
        expect(f, up, "the result's", given(f, up, 0), 1 / a2, NULL, 0);
    expect_alpha(f, down, MOEBIT_PART_DOWN, a2, a2);
    return a2;
}

/* In TRT-LLM's terms, what is added to a sum or clamps it comes in the units of that sum. */
static moebit_status compare_slot(folding *f, moebit_error *error)
{
    const moebit_weights_args *w = f->weights;
    double units[] = {1, 1, 1}, a2 = 1;
    if (!moebit_scales_are_folded(w->scale_terms))
        compare_stored_terms(f);
    else
        a2 = compare_folded_terms(f);
    for (int part = 0; part < MOEBIT_PART_COUNT && w->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM;
         part++)
        units[part] = (part == MOEBIT_PART_DOWN ? a2 : f->a13) * global_scale(f, f->expert, part);
    return moebit_compare_addends(f->c, f->slot, units, error);
}

static moebit_status check_counts(const moebit_comparison *c, moebit_error *error)
{
    for (const moebit_field *field = moebit_expert_fields; field->name; field++) {
        const moebit_tensor *tensor = (const moebit_tensor *)((char *)c->given + field->offset);
        if (moebit_is_key(field) || (field->flags & (MOEBIT_REQUIRED | MOEBIT_BYTES)) ||
            !moebit_present(tensor))
            continue;
        int64_t count = moebit_count_elements(tensor), width = count / c->slots;
        bool bias = moebit_ends_with(field->name, "_bias");
        if (!moebit_is_float(tensor->dtype) ||
            !((count == 1 && !bias) || (count && count % c->slots == 0 && (bias || width <= 2))))
            return moebit_error_set(error, MOEBIT_INVALID,
                                    "%s is no float tensor with a share for each of %d experts",
                                    field->name, c->slots);
    }
    return MOEBIT_OK;
}

moebit_status moebit_compare_scales(moebit_comparison *c, moebit_error *error)
{
    const moebit_weights_args *w = &c->given->weights;
    folding all = {c, w, moebit_has_input_scales(w->act_format, w->per_token_scale), .a13 = 1},
            *f = &all;
    MOEBIT_PROPAGATE(check_counts(c, error));
    if (w->activation != c->layer.model.activation.kind)
        moebit_defect_add(&c->defects, "", "activation", -1, "it is %s, not %s",
                          moebit_choice_name("activation", (int)w->activation),
                          moebit_choice_name("activation", (int)c->layer.model.activation.kind));
    list_choices(f);
    if (f->fixed && moebit_scales_are_folded(w->scale_terms))
        settle_token_scale(f, w->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM
                                  ? NAMED(output1_scale_gate_scalar, false)
                                  : NAMED(w1_alpha, false));
    for (int32_t slot = 0; slot < c->slots; slot++) {
        go_to(f, slot);
        if (f->expert >= 0)
            MOEBIT_PROPAGATE(compare_slot(f, error));
    }
    return MOEBIT_OK;
}
