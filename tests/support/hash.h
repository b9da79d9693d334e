/* 64-bit FNV-1a. Each function continues `hash`. tests/frozen/hashes.txt depends on these bits. */
#ifndef TESTS_SUPPORT_HASH_H
#define TESTS_SUPPORT_HASH_H

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define FNV_START UINT64_C(0xcbf29ce484222325)
#define FNV_PRIME UINT64_C(0x100000001b3)

static inline uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * FNV_PRIME;
    return hash;
}

static inline uint64_t hash_text(uint64_t hash, const char *text)
{
    return hash_bytes(hash, text, strlen(text));
}

static inline uint64_t hash_stream(uint64_t hash, FILE *stream)
{
    uint8_t buffer[4096];
    for (size_t bytes = 0; (bytes = fread(buffer, 1, sizeof buffer, stream)) > 0;)
        hash = hash_bytes(hash, buffer, bytes);
    return hash;
}

#endif
