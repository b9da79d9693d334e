#include "tests/failures/command.h"

#include "tests/checkpoint/tiny_model.h"
#include "tests/probe/simulation.h"
#include "tests/support/hash.h"
#include "validate/case/elements.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_WORDS 40
#define OUTPUT "out/file"
#define OLD_TEXT "old"
#define UNALIGNED_CASE                                                               \
    "{\"__metadata__\":{\"moebit\":\"1\",\"op\":\"evaluate\",\"function\":\"exp\"}," \
    "\"x\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[0,4]}} "
#define SMALL "64,32,4,2"

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
int __real_main(int count, char **words);

static use current;
static int status;
static char printed[1 << 16], noted[1 << 14];
static char usual_printed[sizeof printed];
static uint64_t usual_output, old_output;

static int call_main(const char *line)
{
    char text[512], *words[MAX_WORDS], *rest = NULL;
    int count = 0;
    snprintf(text, sizeof text, "moebit %s --threads 1", line);
    while ((words[count] = strtok_r(count ? NULL : text, " ", &rest)))
        count++;
    /* The streams are replaced and not the descriptors, on which sanitizers report. */
    FILE *const out = stdout, *const err = stderr;
    *printed = *noted = '\0';
    stdout = fmemopen(printed, sizeof printed, "w");
    stderr = fmemopen(noted, sizeof noted, "w");
    int result = __real_main(count, words);
    fclose(stdout);
    fclose(stderr);
    stdout = out;
    stderr = err;
    return result;
}

static void make(const char *line)
{
    if (call_main(line) != 0)
        fail_case("%s: %s", line, noted);
}

/* `to` is the case `from` with some of a result's rows changed. */
static void save_wrong(const char *from, const char *name, const char *to)
{
    moebit_file *file = opened(from);
    moebit_tensor result = editable(file, name);
    memset(result.data, 0, moebit_count_bytes(&result) / 2);
    assert_done(moebit_file_save(file, to, &error));
}

int make_inputs(void **state)
{
    if (enter_directory(state) != 0 || mkdir("out", 0700) != 0 || mkdir("cases", 0700) != 0)
        return -1;
    setenv("TMPDIR", "out", 1);
    simulated = (simulation){.capability = 90, .accumulate = MOEBIT_ACCUMULATE_SM90};
    make("gen moe --shape " SMALL " --tokens 2 -o layer");
    make("run layer --stages -o cases/layer.safetensors");
    make("run layer --numerics trtllm -o other");
    assert_done(moebit_file_save(with_keys(opened("other"), "numerics=exact"), "other", &error));
    save_wrong("cases/layer.safetensors", "out.y", "wrong-sum");
    save_wrong("cases/layer.safetensors", "out.gemm2", "wrong-gemm");
    make("gen quantize --shape " SMALL " --tokens 4 -o codes");
    make("run codes -o cases/codes.safetensors");
    save_wrong("cases/codes.safetensors", "out.x", "wrong-codes");
    make("gen balance --set kind=rebalance --set num_redundant_experts=4 -o balance");
    assert_int_equal(rename(write_raw(UNALIGNED_CASE, 4), "unaligned"), 0);
    tiny_model model = new_qwen();
    save_model(&model, "model", QWEN_CONFIG);
    make("import model --tokens 1 --format bf16 -o imported");
    return 0;
}

static uint64_t hash_of_output(void)
{
    FILE *stream = fopen(OUTPUT, "rb");
    if (!stream)
        fail_case("%s: the output is gone", current.line);
    const uint64_t hash = hash_stream(FNV_START, stream);
    fclose(stream);
    return hash;
}

static void restore_output(void)
{
    write_bytes(OUTPUT, OLD_TEXT, strlen(OLD_TEXT));
}

void begin_use(use wanted)
{
    describe("no fault");
    current = wanted;
    restore_output();
    old_output = hash_of_output();
    run_use();
    if (status != current.status)
        fail_case("%s: exit status %d: %s", current.line, status, noted);
    memcpy(usual_printed, printed, sizeof printed);
    usual_output = hash_of_output();
    restore_output();
}

void run_use(void)
{
    status = call_main(current.line);
}

int last_exit_status(void)
{
    return status;
}

/* A page is also right if it is whole and says that its case could not be judged. */
static bool page_admits_failure(void)
{
    char text[1 << 14] = "";
    FILE *page = fopen("out/file", "r");
    if (!page)
        return false;
    const size_t length = fread(text, 1, sizeof text - 1, page);
    fclose(page);
    return length > 0 && strstr(text, ">not judged<") && strstr(text, "</html>");
}

void expect_whole_files(void)
{
    uint64_t output = hash_of_output();
    if (output != old_output && output != usual_output && !page_admits_failure())
        fail_case("%s: the output is neither the old one nor the right one", current.line);
    DIR *folder = opendir("out");
    for (const struct dirent *entry = NULL; folder && (entry = readdir(folder));)
        if (strstr(entry->d_name, "moebit"))
            fail_case("%s: %s is left behind", current.line, entry->d_name);
    assert_true(folder && closedir(folder) == 0);
    restore_output();
}

void expect_usual_or_refused(int refusal, const char *cause)
{
    bool usual = status == current.status && hash_of_output() == usual_output &&
                 (current.varies || strcmp(printed, usual_printed) == 0);
    if (!usual && !(cause && status == refusal && strstr(noted, cause)))
        fail_case("%s: exit status %d: %.300s\n%.400s", current.line, status, noted, printed);
    expect_whole_files();
}
