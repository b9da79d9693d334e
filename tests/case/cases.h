/* Cases and scratch files for the tests of the tools. */
#ifndef TESTS_CASE_CASES_H
#define TESTS_CASE_CASES_H

#include "moebit/case.h"
#include "tests/support/harness.h"

/* What the last call that was given it had to say. */
extern moebit_error error;

#define assert_done(call) expect_error(call, MOEBIT_OK, "", __FILE__, __LINE__)
#define assert_refused(call, words) expect_error(call, MOEBIT_INVALID, words, __FILE__, __LINE__)
void expect_error(moebit_status got, moebit_status want, const char *words, const char *file,
                  int line);

/* A group runs on the reference, in an empty directory of its own. */
#define RUN_WITH_FILES(tests) cmocka_run_group_tests(tests, enter_directory, leave_directory)
#define RUN_WITH_FILES_ON_CPU(tests) cmocka_run_group_tests(tests, enter_on_cpu, leave_directory)
int enter_directory(void **state);
int enter_on_cpu(void **state);
int leave_directory(void **state);

/* Has the file closed when the group ends. Every function below does so itself. */
moebit_file *kept(moebit_file *file);

moebit_file *opened(const char *path);

/* "moe/nvfp4_situ" */
const char *vector_path(const char *name);
moebit_file *vector(const char *name);

/* `keys` are "key=value", between spaces. */
moebit_file *with_keys(moebit_file *file, const char *keys);
moebit_file *generated(const char *op, const char *keys, const char *shape, int64_t tokens);
moebit_file *results_of(const moebit_file *file, bool stages, bool results_only);
moebit_report report_on(const moebit_file *file);

moebit_tensor view_of(const moebit_file *file, const char *name);

/* Replaces the tensor with a copy that may be written to. */
moebit_tensor editable(moebit_file *file, const char *name);

/* Gives `to` a copy of a tensor under a new name. */
void copy_tensor(moebit_file *to, const char *name, moebit_tensor tensor);

bool same_bytes(moebit_tensor a, moebit_tensor b);

void write_bytes(const char *path, const void *bytes, size_t size);
const char *read_text(const char *path);

/* A file with this header, and `data_bytes` bytes that count up from 0. */
const char *write_raw(const char *header, size_t data_bytes);

#endif
