/* The operations that a case can name. An entry ties each key and tensor of the file to a member
 * of the operation's arguments; running, generating and cross-checking all work from it. */
#ifndef MOEBIT_VALIDATE_CASE_REGISTRY_H
#define MOEBIT_VALIDATE_CASE_REGISTRY_H

#include "common/options/options.h"
#include "io/error.h"
#include "moebit/moebit.h"

#define MOEBIT_OUTPUT_PREFIX "out."

typedef enum moebit_field_type {
    MOEBIT_FIELD_CHOICE,  /* an enumeration */
    MOEBIT_FIELD_FLAG,    /* a bool */
    MOEBIT_FIELD_INTEGER, /* an int32_t */
    MOEBIT_FIELD_REAL,    /* a float */
    MOEBIT_FIELD_INPUT,   /* a moebit_tensor */
    MOEBIT_FIELD_OUTPUT,  /* no member: the operation asks for it by name */
} moebit_field_type;

enum {
    MOEBIT_REQUIRED = 1 << 0,
    MOEBIT_STATED = 1 << 1,    /* a generated case has this key even at its default */
    MOEBIT_RARE = 1 << 2,      /* seldom drawn, because it switches much else off */
    MOEBIT_ON_HOST = 1 << 3,   /* the operation stages this input itself, if at all */
    MOEBIT_BYTES = 1 << 4,     /* scale bytes, which may come typed as E4M3 */
    MOEBIT_AS_I32 = 1 << 5,    /* I64 is narrowed */
    MOEBIT_AS_F32 = 1 << 6,    /* BF16 and F16 are widened */
    MOEBIT_PER_TOKEN = 1 << 7, /* the first axis counts tokens */
    MOEBIT_DENSE = 1 << 8,     /* takes no row stride */
    MOEBIT_PARTIAL = 1 << 9,   /* an output whose padding is not written, and so starts as zeros */
    MOEBIT_OPTIONAL = 1 << 10, /* an output that is made only with the intermediates */
    MOEBIT_UNDRAWN = 1 << 11,  /* a key that the cross-check leaves alone */
};

typedef struct moebit_field {
    const char *name;
    size_t offset;
    const char *enumeration; /* a key of moebit_choices() */
    const char *samples;     /* numbers worth drawing, between spaces */
    moebit_field_type type;
    unsigned flags;
    uint32_t only; /* a bit for each value of the enumeration that is allowed; 0 for all */
} moebit_field;

/* Rows of a table, which ends with {0}. `arguments` is a type of the file that holds the table. */
#define MOEBIT_MEMBER(key, kind, member) \
    .name = (key), .type = (kind), .offset = offsetof(arguments, member)
#define MOEBIT_CHOICE(key, member, values) \
    MOEBIT_MEMBER(key, MOEBIT_FIELD_CHOICE, member), .enumeration = (values)
#define MOEBIT_FLAG(key, member) MOEBIT_MEMBER(key, MOEBIT_FIELD_FLAG, member)
#define MOEBIT_INTEGER(key, member) MOEBIT_MEMBER(key, MOEBIT_FIELD_INTEGER, member)
#define MOEBIT_REAL(key, member) MOEBIT_MEMBER(key, MOEBIT_FIELD_REAL, member)
#define MOEBIT_INPUT(key, member) MOEBIT_MEMBER(key, MOEBIT_FIELD_INPUT, member)
#define MOEBIT_OUTPUT(key) .name = MOEBIT_OUTPUT_PREFIX key, .type = MOEBIT_FIELD_OUTPUT

#define MOEBIT_OUT_DTYPE_KEY "out_dtype"
#define MOEBIT_OUT_DTYPE(member)                                                                  \
    MOEBIT_CHOICE(MOEBIT_OUT_DTYPE_KEY, member, "dtype"), .only = MOEBIT_BIT(MOEBIT_DTYPE_F32) |  \
                                                                  MOEBIT_BIT(MOEBIT_DTYPE_BF16) | \
                                                                  MOEBIT_BIT(MOEBIT_DTYPE_F16)
#define MOEBIT_INDEX_DTYPE(member)                 \
    MOEBIT_CHOICE("index_dtype", member, "dtype"), \
        .only = MOEBIT_BIT(MOEBIT_DTYPE_I32) | MOEBIT_BIT(MOEBIT_DTYPE_I64)

/* A table whose offsets count from `base`, so that the layer can share its stages' tables. */
typedef struct moebit_field_group {
    const moebit_field *fields;
    size_t base;
} moebit_field_group;

#define MOEBIT_MAX_GROUPS 8
#define MOEBIT_MAX_FIELDS 256

struct moebit_runner;
struct moebit_generator;

typedef struct moebit_operation {
    const char *name;
    const char *kind; /* among those of the same name, or NULL */
    size_t arguments_size;
    moebit_field_group groups[MOEBIT_MAX_GROUPS];
    unsigned numerics;
    const char *recipe_key; /* the key that names the format which recipes apply to */
    bool slots_unordered;   /* a token's (id, weight) pairs compare as a set */
    int rounds;             /* of the default cross-check */

    void (*defaults)(void *arguments);
    /* Asks the runner for the outputs and calls the library. */
    void (*run)(struct moebit_runner *runner, void *arguments);
    /* Adds inputs. Drawn arguments are first made valid; changes are written back as keys. */
    void (*make)(struct moebit_generator *generator, void *arguments);
    /* NULL, or whether a token's result depends on the other tokens. */
    bool (*reads_whole_batch)(const moebit_file *file, const void *arguments,
                              const moebit_numerics *numerics);
} moebit_operation;

/* Ends with NULL. */
extern const moebit_operation *const moebit_operations[];

/* The operation's name, or its kind if it has one. */
const char *moebit_operation_label(const moebit_operation *operation);

/* A NULL `kind` finds the first. */
moebit_status moebit_find_operation(const char *name, const char *kind,
                                    const moebit_operation **operation, moebit_error *error);

/* Whether the file claims to be a case at all. */
bool moebit_is_case(const moebit_file *file);
moebit_status moebit_case_operation(const moebit_file *file, const moebit_operation **operation,
                                    moebit_error *error);

/* An operation's fields in one list, with their offsets counted from the start of its arguments. */
typedef struct moebit_fields {
    moebit_field at[MOEBIT_MAX_FIELDS];
    int count;
} moebit_fields;

void moebit_list_fields(const moebit_operation *operation, moebit_fields *fields);
const moebit_field *moebit_find_key(const moebit_fields *fields, const char *name);
const moebit_field *moebit_find_tensor(const moebit_fields *fields, const char *name);

static inline bool moebit_is_key(const moebit_field *field)
{
    return field->type != MOEBIT_FIELD_INPUT && field->type != MOEBIT_FIELD_OUTPUT;
}

bool moebit_is_output_name(const char *name);

/* "y" for "out.y". */
static inline const char *moebit_bare_name(const char *output_name)
{
    return output_name + sizeof MOEBIT_OUTPUT_PREFIX - 1;
}

/* A bit for each value that a choice or flag can take. */
uint32_t moebit_field_values(const moebit_field *field);

/* A bit for each recipe that the format has. */
uint32_t moebit_recipes_of(moebit_format format);

/* Whether the operation reads this field of moebit_numerics. */
bool moebit_reads_numerics(const moebit_operation *operation, const char *key);

#endif
