#include "tests/judge/verdicts.h"

#include "validate/case/elements.h"

#include <string.h>

moebit_judgement *last;

const moebit_judgement *judged_with(const moebit_file *file, bool exact)
{
    moebit_judge_options options;
    moebit_judge_defaults(&options, sizeof options);
    options.exact = exact;
    moebit_judgement_destroy(last);
    assert_done(moebit_judge(context, file, &options, &last, &error));
    describe("%s", last->detail);
    return last;
}

void assert_holds(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_case("\"%.300s\" lacks \"%s\"", text, words);
}

void assert_judged(const moebit_file *file, moebit_verdict verdict, const char *words)
{
    if (judged_with(file, false)->verdict != verdict)
        fail_case("%s, not %s", moebit_verdict_name(last->verdict), moebit_verdict_name(verdict));
    assert_holds(last->detail, words);
}

moebit_file *without(moebit_file *file, const char *key)
{
    assert_done(moebit_file_set(file, key, NULL, &error));
    return file;
}

moebit_file *small_layer(const char *keys)
{
    return generated("moe", keys, "128,64,8,2", 8);
}

void exchange(moebit_file *file, const char *name, int64_t a, int64_t b)
{
    moebit_tensor tensor = editable(file, name);
    uint64_t bits = moebit_element_bits(&tensor, a);
    moebit_element_put(&tensor, a, moebit_element_bits(&tensor, b));
    moebit_element_put(&tensor, b, bits);
}

void assert_cause(const char *id, bool circumstantial)
{
    if (last->cause_count == 0 || strcmp(last->causes[0]->id, id) != 0)
        fail_case("the cause is %s, not %s", last->cause_count ? last->causes[0]->id : "none", id);
    assert_int_equal(last->causes[0]->circumstantial, circumstantial);
    assert_int_equal(last->causes[0]->reproduces, !circumstantial);
}
