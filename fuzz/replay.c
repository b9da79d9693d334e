/* Runs a target once on each file that is named, without libFuzzer. */
#include "fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>

static bool replay(const char *path)
{
    FILE *stream = fopen(path, "rb");
    if (!stream)
        return false;
    long size = fseek(stream, 0, SEEK_END) == 0 ? ftell(stream) : -1;
    uint8_t *data = size < 0 ? NULL : malloc(size ? (size_t)size : 1);
    bool read = data && fseek(stream, 0, SEEK_SET) == 0 &&
                fread(data, 1, (size_t)size, stream) == (size_t)size;
    fclose(stream);
    if (read)
        LLVMFuzzerTestOneInput(data, (size_t)size);
    free(data);
    return read;
}

int main(int count, char **paths)
{
    if (count < 2)
        fprintf(stderr, "usage: %s FILE...\n", paths[0]);
    for (int i = 1; i < count; i++) {
        fprintf(stderr, "%s\n", paths[i]);
        if (!replay(paths[i])) {
            fprintf(stderr, "%s: cannot read the file\n", paths[i]);
            return 2;
        }
    }
    return count < 2 ? 2 : 0;
}
