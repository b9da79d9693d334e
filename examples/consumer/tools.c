/* Prints the verdict on a case file. */
#include <moebit/case.h>

#include <stdio.h>

int main(int count, char **words)
{
    if (count != 2) {
        fprintf(stderr, "usage: %s CASE\n", words[0]);
        return 2;
    }
    moebit_context *context = NULL;
    moebit_file *file = NULL;
    moebit_error error;
    moebit_report report;
    report.size = sizeof report;
    bool checked = moebit_context_create(NULL, &context, &error) == MOEBIT_OK &&
                   moebit_file_open(words[1], &file, &error) == MOEBIT_OK &&
                   moebit_case_check(context, file, &report, &error) == MOEBIT_OK;
    if (checked)
        puts(moebit_verdict_name(report.verdict));
    else
        fprintf(stderr, "%s\n", error.message);
    moebit_file_close(file);
    moebit_context_destroy(context);
    return !checked;
}
