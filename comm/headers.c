/* What the ranks tell each other ahead of their rows, and whether that lets the call go on. */
#include "comm/comm.h"

#include <stdio.h>

typedef struct printed {
    char text[32];
} printed;

static void add_setting(moebit_comm *comm, moebit_shared_setting setting, int32_t value)
{
    if (comm->header.setting_count == MOEBIT_MAX_SHARED_SETTINGS) {
        moebit_fail(comm->context, MOEBIT_UNSUPPORTED, "the ranks have too much to agree on");
        return;
    }
    comm->settings[comm->header.setting_count] = setting;
    comm->header.settings[comm->header.setting_count++] = value;
}

void moebit_agree(moebit_comm *comm, const char *name, int64_t value)
{
    add_setting(comm, (moebit_shared_setting){.name = name}, (int32_t)value);
}

void moebit_agree_choice(moebit_comm *comm, const char *name, const char *enumeration, int value)
{
    add_setting(comm, (moebit_shared_setting){.name = name, .enumeration = enumeration}, value);
}

void moebit_agree_real(moebit_comm *comm, const char *name, float value)
{
    add_setting(comm, (moebit_shared_setting){.name = name, .real = true},
                (int32_t)moebit_bits(value));
}

void moebit_agree_numerics(moebit_comm *comm, const moebit_numerics *numerics)
{
    moebit_agree_choice(comm, "the preset", "preset", (int)numerics->preset);
    const char *key;
    for (int i = 0; (key = moebit_numerics_key(i)); i++)
        moebit_agree_choice(comm, key, moebit_choices(key) ? key : NULL,
                            moebit_numerics_get(numerics, key));
}

void moebit_write_headers(moebit_comm *comm)
{
    moebit_header *header = &comm->header;
    const bool failed = !moebit_ok(comm->context);
    if (failed) {
        moebit_post(comm, moebit_tensor_2d(NULL, MOEBIT_DTYPE_U8, 0, 0), NULL);
        memcpy(header->failure, comm->context->message, sizeof header->failure);
    }
    header->rank = comm->config.rank;
    header->status = (int32_t)comm->context->status;
    header->row_bytes = moebit_row_bytes(&comm->outbox.rows);
    header->most_bytes = 0;
    (void)snprintf(header->operation, sizeof header->operation, "%s", comm->operation);
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        header->most_bytes =
            moebit_most(header->most_bytes, moebit_mail_bytes(&comm->outbox, rank));
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        comm->sent[rank] = *header;
        comm->sent[rank].rows = comm->outbox.of[rank].count;
    }
}

static printed print_setting(const moebit_shared_setting *setting, int32_t value)
{
    printed out;
    if (setting->enumeration)
        (void)snprintf(out.text, sizeof out.text, "%s",
                       moebit_choice_name(setting->enumeration, value));
    else if (setting->real)
        (void)snprintf(out.text, sizeof out.text, "%.9g", moebit_float((uint32_t)value));
    else
        (void)snprintf(out.text, sizeof out.text, "%d", value);
    return out;
}

/* If any two ranks differ, every rank differs from one of them, so all come to the same end. */
static bool check_agreement(moebit_comm *comm, const moebit_header *other)
{
    moebit_context *context = comm->context;
    const moebit_header *own = &comm->header;
    if (strncmp(other->operation, own->operation, sizeof own->operation) != 0)
        return moebit_invalid(context, "rank %d is out of step: it has called %.*s", other->rank,
                              (int)sizeof other->operation, other->operation);
    for (int32_t i = 0; i < own->setting_count && i < other->setting_count; i++)
        if (own->settings[i] != other->settings[i])
            return moebit_invalid(
                context, "the ranks disagree about %s: %s on rank %d, %s on rank %d",
                comm->settings[i].name, print_setting(&comm->settings[i], own->settings[i]).text,
                own->rank, print_setting(&comm->settings[i], other->settings[i]).text, other->rank);
    return (own->setting_count == other->setting_count && own->row_bytes == other->row_bytes) ||
           moebit_invalid(context, "rank %d runs another release of the library", other->rank);
}

static bool is_sound(const moebit_header *header, int32_t rank)
{
    return header->rank == rank && header->operation[0] &&
           (header->status == MOEBIT_OK || moebit_is_failure(header->status)) &&
           header->rows >= 0 && header->rows <= MOEBIT_MAX_EXTENT;
}

bool moebit_check_headers(moebit_comm *comm)
{
    moebit_context *context = comm->context;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        const moebit_header *header = &comm->received[rank];
        const bool sound = is_sound(header, rank);
        comm->closed |= !sound || header->aborts;
        if (!sound)
            moebit_fail(context, MOEBIT_IO_ERROR, "what came from rank %d is not its message",
                        rank);
        else if (header->status != MOEBIT_OK)
            moebit_fail(context, (moebit_status)header->status, "rank %d failed: %.*s", rank,
                        (int)sizeof header->failure, header->failure);
    }
    for (int32_t rank = 0; rank < comm->config.ranks && moebit_ok(context); rank++)
        check_agreement(comm, &comm->received[rank]);
    return moebit_ok(context);
}
