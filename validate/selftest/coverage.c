/* Proof that a sweep has had everything that the registry offers. */
#include "validate/selftest/selftest.h"

#include "common/runtime/context.h"
#include "io/text.h"

#include <stdio.h>
#include <string.h>

enum {
    NO_TOKENS,
    STRIDES,
    ODD_SIZE,
    FIRST_DATA,
    FIRST_ROUTES = FIRST_DATA + MOEBIT_MOST_DATA_KINDS,
    TRAIT_COUNT = FIRST_ROUTES + MOEBIT_ROUTES_COUNT,
};

static const char *trait_name(int trait)
{
    static const char *const general[] = {"no tokens", "row strides", "an odd size"};
    static const char *const routes[] = {"even routing", "empty experts",
                                         "all tokens on one expert", "id -1"};
    if (trait >= FIRST_ROUTES)
        return routes[trait - FIRST_ROUTES];
    return trait >= FIRST_DATA ? moebit_choice_name("data", (int)trait - FIRST_DATA)
                               : general[trait];
}

static void cover_traits(moebit_coverage *coverage, const moebit_round *round)
{
    const moebit_generator *generator = &round->generator;
    uint32_t all_data = moebit_distribution_bits();
    uint32_t possible = MOEBIT_BIT(STRIDES) | (uint32_t)generator->has_width << ODD_SIZE |
                        (generator->has_data ? all_data << FIRST_DATA : 0) |
                        generator->possible_routes << FIRST_ROUTES;
    uint32_t had =
        (uint32_t)round->strided << STRIDES | (uint32_t)generator->has_odd_size << ODD_SIZE |
        MOEBIT_BIT(FIRST_DATA + generator->data) | MOEBIT_BIT(FIRST_ROUTES + generator->routes);
    coverage->possible_traits |= possible;
    coverage->traits |= had & possible;
}

static bool has_values(const moebit_field *field)
{
    return field->type == MOEBIT_FIELD_CHOICE || field->type == MOEBIT_FIELD_FLAG;
}

static void cover_settings(moebit_coverage *coverage, const moebit_settings *settings,
                           const moebit_file *file, const moebit_file *results)
{
    for (int i = 0; i < settings->fields.count; i++) {
        const moebit_field *field = &settings->fields.at[i];
        if (has_values(field))
            coverage->fields[i] |= MOEBIT_BIT(moebit_key_get(field, settings->arguments));
        else if (moebit_is_key(field))
            coverage->fields[i] |= moebit_file_get(file, field->name) != NULL;
        else
            coverage->fields[i] |=
                moebit_file_find(field->type == MOEBIT_FIELD_INPUT ? file : results, field->name) !=
                NULL;
    }
}

/* A case keeps only the overrides that it reads. Those that define a format count only then; a
 * sweep of the default length would leave some of the others to chance. */
static void cover_numerics(moebit_coverage *coverage, const moebit_numerics *drawn,
                           const moebit_numerics *kept)
{
    coverage->presets |= MOEBIT_BIT(kept->preset);
    FOR_EACH_OPTION (option) {
        const bool of_format =
            option->need == MOEBIT_NEEDS_4OVER6 || option->need == MOEBIT_NEEDS_FP8_BLOCK;
        const int value = moebit_numerics_get(of_format ? kept : drawn, option->key);
        const size_t field =
            (option->offset - offsetof(moebit_numerics, accumulate)) / sizeof value;
        coverage->numerics[field] |= MOEBIT_BIT(moebit_choices(option->key) ? value : value > 1);
    }
}

moebit_status moebit_cover(moebit_coverage *coverage, const moebit_round *round,
                           const moebit_file *results, moebit_error *error)
{
    /* Without tokens nothing is computed, so such a round counts for nothing else. */
    if (round->generator.tokens == 0) {
        coverage->traits |= MOEBIT_BIT(NO_TOKENS);
        return MOEBIT_OK;
    }
    cover_traits(coverage, round);
    moebit_settings settings;
    moebit_status status = moebit_settings_read(round->generator.file, &settings, error);
    if (status == MOEBIT_OK) {
        cover_settings(coverage, &settings, round->generator.file, results);
        cover_numerics(coverage, &round->generator.settings.numerics, &settings.numerics);
    }
    moebit_settings_release(&settings);
    return status;
}

static void require(moebit_gaps *gaps, bool had, const char *name, const char *value)
{
    gaps->items++;
    if (had)
        return;
    char item[96];
    snprintf(item, sizeof item, "%s%s%s", name, value ? "=" : "", value ? value : "");
    moebit_list_append(gaps->list, sizeof gaps->list, item);
    gaps->missing++;
}

static void require_values(moebit_gaps *gaps, const moebit_field *key, uint32_t had)
{
    uint32_t values = moebit_field_values(key);
    for (int value = 0; value < 32; value++)
        if (values & MOEBIT_BIT(value))
            require(gaps, had & MOEBIT_BIT(value), key->name,
                    key->enumeration ? moebit_choice_name(key->enumeration, value)
                                     : (value ? "1" : "0"));
}

/* Those that apply to some format of the operation. */
static uint32_t possible_recipes(const moebit_field *format_key)
{
    uint32_t formats = moebit_field_values(format_key);
    uint32_t recipes = MOEBIT_BIT(0);
    for (int format = 0; format < 32; format++)
        if (formats & MOEBIT_BIT(format))
            recipes |= moebit_recipes_of((moebit_format)format);
    return recipes;
}

moebit_gaps moebit_find_gaps(const moebit_coverage *coverage, const moebit_operation *operation)
{
    moebit_gaps gaps = {0};
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    for (int i = 0; i < fields.count; i++) {
        if (fields.at[i].flags & MOEBIT_UNDRAWN)
            continue;
        if (has_values(&fields.at[i]))
            require_values(&gaps, &fields.at[i], coverage->fields[i]);
        else
            require(&gaps, coverage->fields[i], fields.at[i].name, NULL);
    }
    moebit_field key = {.name = MOEBIT_PRESET_KEY, .enumeration = "preset"};
    if (operation->numerics)
        require_values(&gaps, &key, coverage->presets);
    for (int i = 0; i < MOEBIT_MAX_NUMERICS_KEYS && moebit_numerics_key(i); i++) {
        key = (moebit_field){.name = moebit_numerics_key(i), .enumeration = moebit_numerics_key(i)};
        if (!moebit_reads_numerics(operation, key.name))
            continue;
        if (strstr(key.name, "recipe"))
            key.only = possible_recipes(moebit_find_key(&fields, operation->recipe_key));
        if (moebit_choices(key.name))
            require_values(&gaps, &key, coverage->numerics[i]);
        else
            require(&gaps, coverage->numerics[i] & MOEBIT_BIT(true), key.name, NULL);
    }
    for (int trait = 0; trait < TRAIT_COUNT; trait++)
        if (trait == NO_TOKENS || (coverage->possible_traits & MOEBIT_BIT(trait)))
            require(&gaps, coverage->traits & MOEBIT_BIT(trait), trait_name(trait), NULL);
    return gaps;
}

typedef struct path_census {
    moebit_gaps gaps;
    const char *subject;
} path_census;

static void require_path(void *opaque, const char *name, bool taken)
{
    path_census *census = opaque;
    char item[96];
    snprintf(item, sizeof item, "%s on %s", name, census->subject);
    require(&census->gaps, taken, item, NULL);
}

moebit_gaps moebit_find_untaken_paths(const moebit_panel *panel)
{
    path_census census = {0};
    for (const moebit_subject *at = panel->subjects; at < panel->subjects + panel->count; at++) {
        census.subject = at->name;
        if (at->context->backend.list_paths)
            at->context->backend.list_paths(at->context, require_path, &census);
    }
    return census.gaps;
}
