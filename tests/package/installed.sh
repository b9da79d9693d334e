#!/bin/sh
# Installs a finished build, moves it, and uses it in every way.
# Usage: installed.sh SOURCE_DIR BUILD_DIR LIBRARY_FOLDER
. "$(dirname "$0")/common.sh"

for component in Runtime Development Command; do
    quietly "$CMAKE" --install "$2" --prefix "$work/first" --component $component
done
mv first prefix
prefix=$work/prefix
libraries=$prefix/$3
if grep -rlF -e "$1" -e "$2" -e "$work" "$libraries/cmake" "$libraries/pkgconfig"; then
    fail "those files name the source, the build or the first prefix"
fi

quietly prefix/bin/moebit gen quantize -o case
quietly prefix/bin/moebit run case -o case

for library in moebit moebit_tools; do
    file=$libraries/lib$library.so
    readelf -d "$file" | grep -q "SONAME.*\[lib$library\.so\.[0-9]*\]" || fail "$file has no soname"
    if ldd -r "$file" 2>&1 | grep -e "undefined symbol" -e "not found"; then
        fail "$file does not load"
    fi
done
diff -r "$1/include" prefix/include || fail "the installed headers are not those of the source"

# An archive cannot hide its inner names, so they must stay clear of a program's.
if nm -g --defined-only "$libraries"/*.a | grep ' [BDRT] ' | grep -v moebit; then
    fail "those names in the archives lack the prefix"
fi

run_examples() {
    for suffix in "" _static; do
        expect_output "$rounded" "$1/core$suffix"
        expect_output identical "$1/tools$suffix" case
    done
    readelf -d "$1/tools" | grep -q libmoebit_tools || fail "$1/tools is not linked dynamically"
    if readelf -d "$1/core_static" "$1/tools_static" | grep libmoebit; then
        fail "the static programs in $1 need a shared moebit"
    fi
}

for language in C CXX; do
    quietly "$CMAKE" -S consumer -B $language -DLANGUAGE=$language -DCMAKE_PREFIX_PATH="$prefix"
    quietly "$CMAKE" --build $language
    run_examples $language
done

export PKG_CONFIG_PATH="$libraries/pkgconfig"
expect_output "moebit $("$PKG_CONFIG" --modversion moebit)" prefix/bin/moebit --version
for language in c c++; do
    compiler=$CC
    [ $language = c ] || compiler=$CXX
    mkdir pkg-$language
    for example in core:moebit tools:moebit_tools; do
        name=${example%:*}
        shared=$("$PKG_CONFIG" --cflags --libs "${example#*:}")
        static=$("$PKG_CONFIG" --static --cflags --libs "${example#*:}" |
            sed 's/-l\(moebit[a-z_]*\)/-l:lib\1.a/g')
        # shellcheck disable=SC2086 # the flags are lists of words
        quietly "$compiler" -x $language "consumer/$name.c" $shared -Wl,-rpath,"$libraries" \
            -o "pkg-$language/$name"
        # shellcheck disable=SC2086
        quietly "$compiler" -x $language "consumer/$name.c" $static -o "pkg-$language/${name}_static"
    done
    run_examples pkg-$language
done
