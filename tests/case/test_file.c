/* Reading and writing safetensors files. */
#include "tests/case/cases.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define ENTRY(name, type, shape, begin, end)                                               \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":[" shape "],\"data_offsets\":[" #begin \
    "," #end "]}"
#define PAIR ENTRY("a", "F32", "2", 0, 8)

static moebit_status try_open(const char *path)
{
    moebit_file *file = NULL;
    moebit_status status = moebit_file_open(path, &file, &error);
    assert_true((file != NULL) == (status == MOEBIT_OK));
    moebit_file_close(file);
    return status;
}

TEST(headers_as_people_write_them_give_the_same_tensor)
{
    static const char *const headers[] = {
        "{" PAIR "}",
        "{" PAIR "} \n\t ",
        " \r\n{\r\n  " PAIR "\r\n}",
        "{" PAIR ",\"__metadata__\":null}",
        "{" PAIR ",\"__metadata__\":{}}",
        "{\"a\":{\"data_offsets\":[0,8],\"x\":{\"y\":[1.5]},\"shape\":[2],\"dtype\":\"F32\"}}",
        "{" ENTRY("\\u0061", "F32", "2", 0, 8) "," ENTRY("", "U8", "0,7", 8, 8) "}",
        "{" ENTRY("\\ud83d\\ude00", "I64", "0", 0, 0) "," PAIR "}",
    };
    for (int i = 0; i < COUNT(headers); i++) {
        describe("%s", headers[i]);
        moebit_tensor a = view_of(opened(write_raw(headers[i], 8)), "a");
        assert_int_equal(a.dtype, MOEBIT_DTYPE_F32);
        assert_int_equal(a.shape[0], 2);
        assert_int_equal((uintptr_t)a.data % sizeof(float), 0);
        assert_memory_equal(a.data, "\0\1\2\3\4\5\6\7", 8);
    }
}

TEST(a_header_may_be_padded_with_nul)
{
    write_bytes("padded", "\4\0\0\0\0\0\0\0{}\0\0", 12);
    assert_null(moebit_file_next(opened("padded"), NULL));
}

TEST(narrow_types_and_scalars_become_what_operations_take)
{
    moebit_file *file =
        opened(write_raw("{" ENTRY("w", "F4", "2,6", 0, 6) "," ENTRY(
                             "s", "F8_E8M0", "2", 6, 8) "," ENTRY("g", "F32", "", 8, 12) "}",
                         12));
    moebit_tensor w = view_of(file, "w");
    assert_true(w.dtype == MOEBIT_DTYPE_U8 && w.shape[0] == 2 && w.shape[1] == 3);
    assert_int_equal(view_of(file, "s").dtype, MOEBIT_DTYPE_U8);
    assert_true(view_of(file, "g").rank == 1 && view_of(file, "g").shape[0] == 1);

    assert_done(moebit_file_save(file, "copy", &error));
    const moebit_entry *copy = moebit_file_find(opened("copy"), "w");
    assert_string_equal(copy->type, "F4");
    assert_int_equal(copy->shape[1], 6);
}

TEST(a_view_refuses_what_no_operation_takes)
{
    static const char *const cases[][2] = {
        {"{" ENTRY("a", "F8_E4M3FNUZ", "8", 0, 8) "}", "F8_E4M3FNUZ"},
        {"{" ENTRY("a", "U8", "1,1,2,2,2", 0, 8) "}", "5 axes"},
        {"{" ENTRY("a", "F4", "16,1", 0, 8) "}", "whole bytes"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        moebit_tensor tensor;
        assert_refused(moebit_file_view(opened(write_raw(cases[i][0], 8)), "a", &tensor, &error),
                       cases[i][1]);
    }
}

TEST(inconsistent_headers_are_refused_by_name)
{
    static const char *const cases[][2] = {
        {"{" ENTRY("a", "F32", "3", 0, 12) "}", "truncated"},
        {"{" ENTRY("a", "F32", "1", 0, 4) "}", "4 trailing bytes"},
        {"{" ENTRY("a", "F32", "1", 4, 8) "}", "4 bytes before tensor a"},
        {"{" PAIR "," ENTRY("b", "F32", "1", 4, 8) "}", "a and b overlap"},
        {"{" PAIR "," ENTRY("b", "F32", "0", 4, 4) "}", "overlap"},
        {"{" PAIR "," PAIR "}", "duplicate"},
        {"{" ENTRY("a", "F32", "3", 0, 8) "}", "takes 12 bytes"},
        {"{" ENTRY("a", "f32", "2", 0, 8) "}", "unknown dtype \"f32\""},
        {"{" ENTRY("a", "F32", "2.0", 0, 8) "}", "shape"},
        {"{" ENTRY("a", "F32", "-2", 0, 8) "}", "shape"},
        {"{" ENTRY("a", "F32", "2", 8, 0) "}", "data_offsets"},
        {"{" ENTRY("a", "F4", "15", 0, 8) "}", "whole number of bytes"},
        {"{" ENTRY("a", "U8", "4294967296,4294967296,0", 0, 0) "}", "too large"},
        {"{" ENTRY("a", "U8", "1,1,1,1,1,1,1,1,8", 0, 8) "}", "9 axes"},
        {"{" PAIR ",\"__metadata__\":{\"top_k\":8}}", "top_k is not a string"},
        {"{" PAIR ",\"__metadata__\":[]}", "not an object"},
        {"{\"a\":7}", "no dtype"},
        {"[]", "not an object"},
        {"{" PAIR, "bad JSON"},
        {"", "bad JSON"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        describe("%s", cases[i][0]);
        assert_refused(try_open(write_raw(cases[i][0], 8)), cases[i][1]);
    }
}

TEST(other_files_are_recognised)
{
    static const char *const cases[][2] = {
        {"", "empty"},
        {"abc", "truncated"},
        {"version https://git-lfs.github.com/spec/v1\n", "LFS"},
        {"PK\3\4 and so on", "zip"},
        {"some text in a file", "not a safetensors file"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        write_bytes("other", cases[i][0], strlen(cases[i][0]));
        assert_refused(try_open("other"), cases[i][1]);
    }
    assert_refused(try_open("."), "directory");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_refused(try_open("pipe"), "pipe");
    assert_int_equal(try_open("absent"), MOEBIT_IO_ERROR);
}

TEST(every_truncation_is_refused)
{
    const char *path = write_raw("{" PAIR "}", 8);
    for (off_t size = 8 + (off_t)strlen("{" PAIR "}") + 7; size > 0; size--) {
        assert_int_equal(truncate(path, size), 0);
        assert_refused(try_open(path), "truncated");
    }
}

static const char *header_with(const char *start, const char *repeated, size_t count)
{
    char *header = scratch(strlen(start) + strlen(repeated) * count + 1);
    char *end = stpcpy(header, start);
    while (count--)
        end = stpcpy(end, repeated);
    return header;
}

TEST(headers_past_the_limits_are_refused)
{
    assert_refused(try_open(write_raw(header_with("{\"a\":", "[", MOEBIT_MAX_JSON_DEPTH), 0)),
                   "nested");
    assert_refused(try_open(write_raw(header_with("{\"a\":[", "0,", MOEBIT_MAX_JSON_VALUES), 0)),
                   "values");
    char *keys = scratch(16 * (size_t)MOEBIT_MAX_METADATA_KEYS);
    char *end = stpcpy(keys, "{\"__metadata__\":{\"a\":\"\"");
    for (int i = 0; i < MOEBIT_MAX_METADATA_KEYS; i++)
        end += snprintf(end, 16, ",\"%d\":\"\"", i);
    stpcpy(end, "}}");
    assert_refused(try_open(write_raw(keys, 0)), "keys");
    const char *longest = header_with("", "a", MOEBIT_MAX_JSON_STRING_BYTES);
    assert_refused(try_open(write_raw(header_with("{\"aaaa", longest, 1), 0)), "string");
    moebit_file *file = NULL;
    assert_done(moebit_file_create(&file, &error));
    assert_done(moebit_file_set(kept(file), "note", longest, &error));
    assert_done(moebit_file_save(file, "longest", &error));
    assert_done(moebit_file_set(file, "note", header_with("a", longest, 1), &error));
    assert_refused(moebit_file_save(file, "longest", &error), "string");
    /* Brackets in a string are text. */
    const char *start = header_with("{\"__metadata__\":{\"a\":\"\\\"", "[", 1000);
    assert_done(try_open(write_raw(header_with(start, "\"}}", 1), 0)));
}

static moebit_file *small_file(void)
{
    moebit_file *file = NULL;
    assert_done(moebit_file_create(&file, &error));
    moebit_tensor bytes = moebit_tensor_1d("abc", MOEBIT_DTYPE_U8, 3);
    moebit_tensor wide = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I64, 40, 40);
    assert_done(moebit_file_borrow(kept(file), "a \"quoted\"\n name", &bytes, &error));
    assert_done(moebit_file_add(file, "wide", &wide, &error));
    ((int64_t *)wide.data)[1599] = INT64_MIN;
    assert_done(moebit_file_set(file, "note", "caf\xc3\xa9\t", &error));
    return file;
}

TEST(a_saved_file_reads_back_aligned)
{
    moebit_file *file = small_file();
    assert_refused(moebit_file_set(file, "bad", "\xff", &error), "UTF-8");
    assert_done(moebit_file_save(file, "d\xc3\xa9j\xc3\xa0 vu", &error));
    moebit_file *read = opened("d\xc3\xa9j\xc3\xa0 vu");
    assert_string_equal(moebit_file_get(read, "note"), "caf\xc3\xa9\t");
    assert_null(moebit_file_next_key(read, "note"));
    assert_int_equal((uintptr_t)moebit_file_find(read, "wide")->data % 8, 0);
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        assert_true(same_bytes(view_of(file, at->name), view_of(read, at->name)));

    moebit_file_remove(read, "wide");
    assert_done(moebit_file_save(read, "d\xc3\xa9j\xc3\xa0 vu", &error));
    read = opened("d\xc3\xa9j\xc3\xa0 vu");
    assert_null(moebit_file_find(read, "wide"));
    assert_memory_equal(moebit_file_next(read, NULL)->data, "abc", 3);
}

static int count_entries(const char *path)
{
    int count = -2;
    DIR *directory = opendir(path);
    if (!directory)
        fail_case("cannot list %s", path);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

TEST(a_failed_save_leaves_everything_as_it_was)
{
    assert_int_equal(mkdir("full", 0700), 0);
    write_bytes("full/out", "old", 3);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, usual.rlim_max});
    moebit_status status = moebit_file_save(small_file(), "full/out", &error);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, MOEBIT_IO_ERROR);
    assert_string_equal(read_text("full/out"), "old");
    assert_int_equal(moebit_file_save(small_file(), "full/no/out", &error), MOEBIT_IO_ERROR);
    assert_int_equal(moebit_file_save(small_file(), "full", &error), MOEBIT_IO_ERROR);
    assert_int_equal(count_entries("full"), 1);
}

TEST(saving_keeps_links_and_permissions)
{
    write_bytes("target", "old", 3);
    assert_true(chmod("target", 0640) == 0 && symlink("target", "link") == 0);
    assert_done(moebit_file_save(small_file(), "link", &error));
    struct stat about;
    assert_true(lstat("link", &about) == 0 && S_ISLNK(about.st_mode));
    assert_true(stat("target", &about) == 0 && (about.st_mode & 0777) == 0640);
    assert_non_null(moebit_file_find(opened("target"), "wide"));

    assert_true(mkdir("links", 0700) == 0 && symlink("../new", "links/ahead") == 0);
    assert_done(moebit_file_save(small_file(), "links/ahead", &error));
    assert_non_null(moebit_file_find(opened("new"), "wide"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(headers_as_people_write_them_give_the_same_tensor),
        cmocka_unit_test(a_header_may_be_padded_with_nul),
        cmocka_unit_test(narrow_types_and_scalars_become_what_operations_take),
        cmocka_unit_test(a_view_refuses_what_no_operation_takes),
        cmocka_unit_test(inconsistent_headers_are_refused_by_name),
        cmocka_unit_test(other_files_are_recognised),
        cmocka_unit_test(every_truncation_is_refused),
        cmocka_unit_test(headers_past_the_limits_are_refused),
        cmocka_unit_test(a_saved_file_reads_back_aligned),
        cmocka_unit_test(a_failed_save_leaves_everything_as_it_was),
        cmocka_unit_test(saving_keeps_links_and_permissions),
    };
    return RUN_WITH_FILES(tests);
}
