#include "moebit/base.h"

#define TEXT(x) #x
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *moebit_version(void)
{
    return VERSION_TEXT(MOEBIT_VERSION_MAJOR, MOEBIT_VERSION_MINOR, MOEBIT_VERSION_PATCH);
}
