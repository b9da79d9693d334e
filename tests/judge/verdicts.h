/* Asking the judge, and holding it to an answer. */
#ifndef TESTS_JUDGE_VERDICTS_H
#define TESTS_JUDGE_VERDICTS_H

#include "moebit/judge.h"
#include "tests/case/cases.h"

/* The latest judgement. Destroy it when the group ends. */
extern moebit_judgement *last;

const moebit_judgement *judged_with(const moebit_file *file, bool exact);
void assert_judged(const moebit_file *file, moebit_verdict verdict, const char *words);
void assert_cause(const char *id, bool circumstantial); /* the first of the latest judgement */
void assert_holds(const char *text, const char *words);

moebit_file *without(moebit_file *file, const char *key);
moebit_file *small_layer(const char *keys);
void exchange(moebit_file *file, const char *name, int64_t a, int64_t b);

#endif
