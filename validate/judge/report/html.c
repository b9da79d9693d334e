/* The report as one page that needs no script and no other file. */
#include "moebit/judge.h"

#include "io/c_environment.h"
#include "io/output.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define DECADES 4 /* shades for errors from 1e-4 of a row's RMS up to 1, two a decade */
#define SHADES (2 * DECADES + 1)
#define VISIBLE 1e-5 /* a distance that would leave the map blank */
#define NONFINITE (SHADES + 1)

static const char head[] =
    "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
    "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">"
    "<title>moebit check</title><style>\n"
    "body{font:15px/1.5 system-ui,sans-serif;color:#1c2026;background:#fff;max-width:62rem;"
    "margin:2rem auto;padding:0 1rem}\n"
    "h1{font-size:1.3rem;overflow-wrap:anywhere}h2{font-size:1.05rem;margin:1.6rem 0 .4rem}\n"
    "section+section{border-top:1px solid #ccd;margin-top:2.5rem}\n"
    ".scroll{overflow-x:auto}table{border-collapse:collapse;width:100%}\n"
    "th,td{text-align:left;padding:.3rem .8rem .3rem 0;border-bottom:1px solid #e2e5ea;"
    "vertical-align:top}.stages td:not(:last-child),th{white-space:nowrap}\n"
    "th,small,figcaption{color:#555e6b}\n"
    "b{color:#fff;padding:.1em .5em;border-radius:.3em}\n"
    ".identical,.consistent{background:#1d7240}.undecided{background:#8a5a00}"
    ".wrong{background:#b3261e}\n"
    "figure{margin:1rem 0}figure svg{display:block;width:100%;border:1px solid #ccd}\n"
    ".ends{display:flex;justify-content:space-between}\n"
    "i{display:inline-block;width:1.4em;height:.8em;border:1px solid #ccd;margin:0 .3em 0 .8em}\n"
    "</style></head><body>\n";

static const char *const colours[] = {"#ffffff", "#f4f7fb", "#e3ebf6", "#cadbef",
                                      "#a8c4e5", "#7fa8d6", "#5486c2", "#3064a6",
                                      "#17437f", "#0a2350", "#e0218a"};

static void put_text(FILE *page, const char *text)
{
    for (; *text; text++)
        if (*text == '<' || *text == '>' || *text == '&' || *text == '"')
            fprintf(page, "&#%d;", *text);
        else
            fputc((unsigned char)*text < ' ' ? ' ' : *text, page);
}

/* What could not be judged counts among the undecided. */
static moebit_verdict verdict_of(const moebit_judgement *judgement)
{
    return judgement->numerics ? judgement->verdict : MOEBIT_VERDICT_UNDECIDED;
}

static void put_verdict(FILE *page, moebit_verdict verdict)
{
    const char *name = moebit_verdict_name(verdict);
    fprintf(page, "<b class=\"%s\">%s</b>", name, name);
}

static void put_outcome(FILE *page, const moebit_judgement *judgement)
{
    if (judgement->numerics)
        put_verdict(page, judgement->verdict);
    else
        fputs("<b class=\"undecided\">not judged</b>", page);
}

static int shade_of(float error)
{
    if (error == 0 || !isfinite(error))
        return error == 0 ? 0 : NONFINITE;
    return (int)fmaxf(1, fminf(SHADES, SHADES + floorf(2 * log10f(error))));
}

static void put_heat_map(FILE *page, const moebit_finding *finding)
{
    int rows = finding->grid_rows, cols = finding->grid_cols;
    fprintf(page,
            "<figure><figcaption>out.%s from %s: rows 0 to %" PRId64 " downwards</figcaption>"
            "<svg role=\"img\" aria-label=\"Error by row and column\" viewBox=\"0 0 %d %d\" "
            "height=\"%d\" preserveAspectRatio=\"none\" shape-rendering=\"crispEdges\">",
            finding->result, finding->source, finding->rows - 1, cols, rows,
            rows * (rows > 32 ? 4 : 10));
    for (int shade = 1; shade <= NONFINITE; shade++) {
        fprintf(page, "<path fill=\"%s\" d=\"", colours[shade]);
        for (int at = 0; at < rows * cols; at++)
            if (shade_of(finding->errors[at]) == shade)
                fprintf(page, "M%d %dh1v1h-1z", at % cols, at / cols);
        fputs("\"/>", page);
    }
    fprintf(page,
            "</svg><div class=\"ends\"><small>column 0</small><small>%" PRId64
            "</small></div></figure>\n",
            finding->cols - 1);
}

static void put_heat_maps(FILE *page, const moebit_judgement *judgement)
{
    bool any = false;
    for (int i = 0; i < judgement->finding_count; i++) {
        if (judgement->findings[i]->worst < VISIBLE &&
            judgement->findings[i]->verdict < MOEBIT_VERDICT_UNDECIDED)
            continue;
        if (!any) {
            fprintf(page, "<h2>Errors</h2><small>The largest in each cell, over its row's RMS:"
                          "<i></i>none");
            for (int shade = 1; shade <= SHADES; shade += 2)
                fprintf(page, "<i style=\"background:%s\"></i>%g", colours[shade],
                        pow(10, (shade - SHADES) / 2.0));
            fprintf(page, "<i style=\"background:%s\"></i>NaN or Inf</small>\n",
                    colours[NONFINITE]);
        }
        any = true;
        put_heat_map(page, judgement->findings[i]);
    }
}

static void put_causes(FILE *page, const moebit_judgement *judgement)
{
    if (judgement->cause_count == 0) {
        if (judgement->verdict == MOEBIT_VERDICT_WRONG)
            fputs("<h2>Causes</h2><p>No catalogued fault explains this result.</p>\n", page);
        return;
    }
    fputs("<h2>Causes</h2><div class=\"scroll\"><table><tr><th>Fault<th>Stage<th>What goes wrong"
          "<th>Explains<th>Distance left\n",
          page);
    for (int i = 0; i < judgement->cause_count; i++) {
        const moebit_cause *cause = judgement->causes[i];
        fprintf(page, "<tr><td>%s<td>%s<td>%s<td>%s<td>%.2g\n", cause->id, cause->stage,
                cause->description,
                cause->circumstantial ? "which tokens"
                : cause->reproduces   ? "all"
                                      : "a part",
                cause->distance);
    }
    fputs("</table></div>\n", page);
}

static void put_stages(FILE *page, const moebit_judgement *judgement)
{
    if (judgement->finding_count == 0)
        return;
    fputs("<h2>Stages</h2><div class=\"scroll stages\"><table><tr><th>Result<th>From<th>Verdict"
          "<th>Wrong rows<th>Median<th>Worst<th>Slope<th>Nearest variant\n",
          page);
    for (int i = 0; i < judgement->finding_count; i++) {
        const moebit_finding *finding = judgement->findings[i];
        fprintf(page, "<tr><td>%s<td>%s<td>", finding->result, finding->source);
        put_verdict(page, finding->verdict);
        fprintf(page, "<td>%" PRId64 " of %" PRId64 "<td>%.2g<td>%.2g<td>%.4g<td>%s\n",
                finding->wrong_rows, finding->rows, finding->median, finding->worst, finding->slope,
                finding->numerics);
    }
    fputs("</table></div>\n", page);
}

static void put_judgement(FILE *page, const moebit_judgement *judgement, const char *title,
                          size_t number)
{
    fprintf(page, "<section id=\"case%zu\"><h1>", number);
    put_outcome(page, judgement);
    fputc(' ', page);
    put_text(page, title);
    fputs("</h1>\n<p>", page);
    if (*judgement->detail)
        put_text(page, judgement->detail);
    else
        fprintf(page, "Every bit is that of %s.", judgement->numerics);
    fputs("</p>\n", page);
    put_causes(page, judgement);
    put_stages(page, judgement);
    put_heat_maps(page, judgement);
    fputs("</section>\n", page);
}

/* The worst first, since they are what a reader of a long page has come for. */
static void put_index(FILE *page, const moebit_judgement *const *judgements,
                      const char *const *titles, size_t count)
{
    fputs("<section><h1>Cases</h1><div "
          "class=\"scroll\"><table><tr><th>Verdict<th>Case<th>Stage<th>Cause\n",
          page);
    for (int verdict = MOEBIT_VERDICT_WRONG; verdict >= MOEBIT_VERDICT_IDENTICAL; verdict--)
        for (size_t i = 0; i < count; i++) {
            const moebit_judgement *at = judgements[i];
            if ((int)verdict_of(at) != verdict)
                continue;
            fputs("<tr><td>", page);
            put_outcome(page, at);
            fprintf(page, "<td><a href=\"#case%zu\">", i);
            put_text(page, titles[i]);
            fprintf(page, "</a><td>%s<td>%s\n", at->stage ? at->stage : "",
                    at->cause_count ? at->causes[0]->id : "");
        }
    fputs("</table></div></section>\n", page);
}

moebit_status moebit_judgement_save_html(const moebit_judgement *const *judgements,
                                         const char *const *titles, size_t count, const char *path,
                                         moebit_error *error)
{
    char *text = NULL;
    size_t bytes = 0;
    FILE *page = open_memstream(&text, &bytes);
    if (!page)
        return moebit_error_memory(error);
    moebit_c_environment saved = moebit_c_environment_enter();
    fputs(head, page);
    if (count > 1)
        put_index(page, judgements, titles, count);
    for (size_t i = 0; i < count; i++)
        put_judgement(page, judgements[i], titles[i], i);
    fputs("</body></html>\n", page);
    moebit_c_environment_leave(&saved);
    bool written = !ferror(page);
    written = fclose(page) == 0 && written;
    moebit_status status = written ? moebit_write_whole(path, &(moebit_span){text, bytes}, 1, error)
                                   : moebit_error_memory(error);
    free(text);
    return status;
}
