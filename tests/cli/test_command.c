/* The command, as a script sees it. Its path is the first argument. */
#include "tests/case/cases.h"

#include <fcntl.h>
#include <jansson.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_WORDS 32

static char *program;
static const char *out;
static const char *err;

/* `line` is split at spaces. Gives the exit status and fills `out` and `err`. */
static int moebit(const char *line)
{
    char *words[MAX_WORDS] = {program};
    char *rest = memcpy(scratch(strlen(line) + 1), line, strlen(line) + 1);
    for (int i = 1; i < MAX_WORDS - 1; i++)
        words[i] = strtok_r(i == 1 ? rest : NULL, " ", &rest);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, 1, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_addopen(&files, 2, "stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child = 0;
    int status = 0;
    assert_int_equal(posix_spawn(&child, program, &files, NULL, words, environ), 0);
    posix_spawn_file_actions_destroy(&files);
    assert_true(waitpid(child, &status, 0) == child && WIFEXITED(status));
    out = read_text("stdout");
    err = read_text("stderr");
    describe("moebit %s: %.200s", line, err);
    return WEXITSTATUS(status);
}

static void expect(const char *line, int status)
{
    int got = moebit(line);
    if (got != status)
        fail_case("exit status %d, not %d", got, status);
}

static void assert_holds(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_case("\"%.300s\" lacks \"%s\"", text, words);
}

/* A string of the JSON object on the first line of the output, or "null". */
static const char *field(const char *key)
{
    json_t *object = json_loadb(out, strcspn(out, "\n"), 0, NULL);
    json_t *value = json_object_get(object, key);
    if (!value)
        fail_case("no JSON field %s in %.300s", key, out);
    char *text = scratch(1024);
    snprintf(text, 1024, "%s", json_is_null(value) ? "null" : json_string_value(value));
    json_decref(object);
    return text;
}

TEST(gen_run_and_check_follow_each_other)
{
    expect("gen moe --tokens 3 --seed=7 -o case", 0);
    expect("run case -o case --backend ref --numerics hopper --stages", 0);
    assert_string_equal(out, "");
    expect("check case --json --threads 2", 0);
    assert_string_equal(field("file"), "case");
    assert_string_equal(field("verdict"), "identical");
    assert_string_equal(field("stage"), "null");
    assert_holds(out, "\"causes\": []");

    expect("check case --json --exact --set intermediate=bf16", 1);
    assert_string_equal(field("verdict"), "wrong");
    assert_string_equal(field("stage"), "activation");
    expect("info case", 0);
    assert_holds(out, "numerics = hopper");
    expect("info --json", 0);
    assert_string_equal(field("version"), moebit_version());
}

TEST(other_experts_point_to_the_router_too)
{
    expect("gen moe --shape 64,32,8,2 --set routing_method=deepseek_v3 -o case", 0);
    expect("run case -o case", 0);
    expect("check case --set n_group=4 --set topk_group=2", 1);
    assert_holds(out, "cause    R9");
}

TEST(flags_override_the_file)
{
    expect("gen dot --format bf16 --set accumulate=sm80 -o dot", 0);
    expect("run dot -o sm80", 0);
    expect("check sm80 --exact --set accumulate=sm90", 1);
    expect("check sm80 --exact --numerics exact", 1);
    assert_holds(err, "replaces the file's accumulate=sm80");
    expect("check sm80 --exact --set accumulate=sm80 --numerics exact", 0);
    expect("run dot -o native --numerics native --results-only", 0);
    assert_string_not_equal(moebit_file_get(opened("native"), "numerics"), "native");
    assert_null(moebit_file_find(opened("native"), "a"));
    expect("gen layout --set tile_tokens_dim=3 --set kind=permute -o permute", 0);
}

TEST(bad_usage_names_its_cause_and_writes_nothing)
{
    static const char *const cases[][2] = {
        {"", "usage"},
        {"frobnicate", "unknown command"},
        {"run good", "-o OUT is missing"},
        {"run -o kept", "an argument is missing"},
        {"run good good -o kept", "unexpected argument"},
        {"run good -o", "needs a value"},
        {"run good -o kept --fast", "no option --fast"},
        {"run good -o kept --stages=1", "takes no value"},
        {"run good -o kept --backend tpu", "--backend (\"tpu\")"},
        {"run good -o kept --threads -1", "--threads (\"-1\")"},
        {"run good -o kept --numerics fast", "numerics (\"fast\")"},
        {"run good -o kept --set eps", "KEY=VALUE"},
        {"run good -o kept --set esp=1", "did you mean eps?"},
        {"run good -o kept --set eps=1,5", "comma"},
        {"run absent -o kept", "absent: cannot open"},
        {"run kept -o kept", "kept: the file is truncated"},
        {"run good -o absent/out", "absent/out: cannot write"},
        {"gen attention -o kept", "op (\"attention\")"},
        {"gen moe -o kept --tokens 1e3", "--tokens"},
        {"gen moe -o kept --format e5m2", "format (\"e5m2\")"},
        {"gen moe -o kept --set top_k=9", "top_k"},
        {"gen quantize -o kept --format mxfp8 --set recipe=modelopt", "modelopt"},
        {"check good", "no out.* tensor"},
        {"check --html first.safetensors good", "names a case"},
        {"selftest --op attention", "--op (\"attention\")"},
        {"selftest --plant sm70", "sm70"},
    };
    expect("gen norm -o good", 0);
    write_bytes("kept", "old", 3);
    for (int i = 0; i < COUNT(cases); i++) {
        expect(cases[i][0], 2);
        assert_holds(err, cases[i][1]);
        assert_string_equal(out, "");
        assert_string_equal(read_text("kept"), "old");
    }
    expect("run --help", 0);
    assert_holds(out, "--results-only");
}

TEST(a_missing_backend_is_unsupported)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    expect("gen norm -o norm", 0);
    expect("run norm -o never --backend cuda", 3);
    expect("selftest --backend cuda", 3);
    assert_int_not_equal(access("never", F_OK), 0);
    expect("info", 0);
    assert_holds(out, "cuda  not available");
}

TEST(directories_are_walked_and_every_case_is_judged)
{
    assert_true(mkdir("top", 0700) == 0 && mkdir("top/sub", 0700) == 0);
    expect("check top", 2);
    assert_holds(err, "holds no case");
    assert_int_equal(symlink("..", "top/sub/loop"), 0);
    assert_int_equal(symlink(vector_path("route/topk_e16_k2"), "top/sub/b.safetensors"), 0);
    assert_int_equal(symlink(vector_path("approx/h100-samples"), "top/c.safetensors"), 0);
    write_bytes("top/README.md", "text", 4);
    expect("check top --json", 0);
    assert_string_equal(field("file"), "top/sub/b.safetensors");
    assert_string_equal(strchr(out, '\n'), "\n");
    assert_holds(err, "top/c.safetensors: skipped");
    expect("check top/c.safetensors", 2);

    write_bytes("top/a.safetensors", "", 0);
    expect("check top", 2);
    assert_holds(out, "top/sub/b.safetensors");
}

TEST(text_from_a_file_stays_text)
{
    const char *path = "\x1b[2J\"\xff";
    moebit_file *file = vector("route/topk_e16_k2");
    assert_done(moebit_file_set(file, "note", "\x1b[31m\xc2\x9b\nnext", &error));
    assert_done(moebit_file_set(file, "topk", "3", &error));
    assert_done(moebit_file_save(file, path, &error));
    expect("info \x1b[2J\"\xff", 0);
    assert_holds(out, "note = \\x1b[31m\\xc2\\x9b\\x0anext\n");
    assert_true(!strchr(out, '\x1b') && !strchr(err, '\x1b'));
    expect("check \x1b[2J\"\xff", 2);
    assert_holds(err, "top_k");
    assert_true(!strchr(out, '\x1b') && !strchr(err, '\x1b'));
    expect("check --json \x1b[2J\"\xff", 2);
    assert_string_equal(field("file"), "\x1b[2J\"\\xff");
}

TEST(a_planted_model_fails_and_the_failure_replays)
{
    expect("selftest --backend cpu --op dot --rounds 40", 0);
    expect("selftest --backend cpu --op dot --rounds 40 --plant sm80 --save failed --json", 1);
    const char *difference = field("detail");
    assert_holds(difference, "first at [");
    char check[1100];
    snprintf(check, sizeof check, "check --exact %s", field("file"));
    expect(field("replay") + strlen("moebit "), 1);
    assert_holds(out, difference);
    expect(check, 0);
}

TEST(a_planted_model_fails_under_the_plain_presets)
{
    expect("selftest --backend cpu --op tuned-moe --rounds 20 --plant sm100", 1);
    assert_holds(out, "tuned-moe        FAILED");
}

/* In place of Python. Its last argument is the folder for cases. */
static void write_python(const char *body)
{
    FILE *script = fopen("python", "w");
    assert_non_null(script);
    fprintf(script, "#!/bin/sh\nfor folder; do :; done\nmkdir $folder\n%s\n", body);
    assert_int_equal(fclose(script), 0);
    assert_int_equal(chmod("python", 0700), 0);
}

TEST(a_report_is_anonymous_and_replays)
{
    expect("gen moe --tokens 3 -o inputs", 0);
    expect("run inputs -o right", 0);
    expect("run inputs -o other --set activation=gelu", 0);
    expect("add inputs other -o wrong", 0);
    assert_int_equal(setenv("USER", "ada", 1), 0);
    write_python("cp right $folder/a.safetensors; cp wrong $folder/b.safetensors\n"
                 "echo \"Ada at $(uname -n): '/home/a b/c.py', 5 GB/s adapted, $folder/a\"\n"
                 "echo secret >&2; exit 1");
    expect("report --only info --only flashinfer --python ./python -o archive", 1);
    assert_holds(out, "== info: passed\n");
    expect("check archive", 1);
    assert_holds(out, "<name> at <name>: '<path>', 5 GB/s adapted, flashinfer/a\n"
                      "== flashinfer: FAILED\n");
    assert_null(strstr(out, "secret"));
    assert_holds(out, "archive/flashinfer/a.safetensors");
    assert_holds(err, "1 identical, 0 consistent, 0 undecided, 1 wrong, 1 not judged");
}

TEST(a_report_outlives_its_steps)
{
    expect("gen moe --tokens 3 -o inputs", 0);
    expect("run inputs -o right", 0);
    write_python("cp right $folder/a.safetensors; kill -KILL $$");
    expect("report --only flashinfer --python ./python -o archive", 1);
    expect("check archive", 1);
    assert_holds(out, "ended by signal 9\n== flashinfer: FAILED");
    assert_holds(err, "archive: flashinfer: FAILED");
    assert_holds(err, "1 identical");

    /* The shell's parent is the report itself. */
    write_python("kill -TERM $PPID; sleep 60");
    expect("report --only info --only flashinfer --python ./python -o archive", 2);
    expect("check archive", 3);
    assert_holds(out, "== info: passed");
    assert_holds(err, "the report ended before flashinfer did");

    expect("report --only flashinfer --python ./absent -o archive", 3);
    assert_holds(out, "== flashinfer: not all of it could run here");
    expect("check archive", 3);
    expect("report --only info -o archive", 0);
    expect("check archive", 2);
    assert_holds(err, "holds no case");
    expect("report --only probes -o nothing", 2);
    assert_int_not_equal(access("nothing", F_OK), 0);
}

int main(int count, char **words)
{
    program = count == 2 ? words[1] : NULL;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gen_run_and_check_follow_each_other),
        cmocka_unit_test(other_experts_point_to_the_router_too),
        cmocka_unit_test(flags_override_the_file),
        cmocka_unit_test(bad_usage_names_its_cause_and_writes_nothing),
        cmocka_unit_test(a_missing_backend_is_unsupported),
        cmocka_unit_test(directories_are_walked_and_every_case_is_judged),
        cmocka_unit_test(text_from_a_file_stays_text),
        cmocka_unit_test(a_planted_model_fails_and_the_failure_replays),
        cmocka_unit_test(a_report_is_anonymous_and_replays),
        cmocka_unit_test(a_report_outlives_its_steps),
        cmocka_unit_test(a_planted_model_fails_under_the_plain_presets),
    };
    return program ? RUN_WITH_FILES(tests) : 2;
}
