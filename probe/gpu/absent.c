#include "probe/device.h"

moebit_status probe_open_gpu(probe_device *device, moebit_error *error)
{
    (void)device;
    return moebit_error_set(error, MOEBIT_UNSUPPORTED, "probe needs a GPU: this build has no CUDA");
}

void probe_close_gpu(probe_device *device)
{
    (void)device;
}
