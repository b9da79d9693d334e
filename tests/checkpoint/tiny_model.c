#include "tests/checkpoint/tiny_model.h"

#include "tests/support/samples.h"

#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void empty_model_folder(void)
{
    glob_t found;
    mkdir("model", 0700);
    if (glob("model/*", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_int_equal(unlink(found.gl_pathv[i]), 0);
    globfree(&found);
}

tiny_model new_model(moebit_dtype dtype, const char *block)
{
    tiny_model model = {
        .w13 = normal(new_stack(dtype, EXPERTS + SHARED, 2 * WIDTH, HIDDEN), 0.125f),
        .block = block,
    };
    model.w2 = normal(new_stack(dtype, EXPERTS + SHARED, HIDDEN, WIDTH), 0.125f);
    model.w13_bias = normal(new_matrix(dtype, EXPERTS, 2 * WIDTH), 1);
    model.w2_bias = normal(new_matrix(dtype, EXPERTS, HIDDEN), 1);
    model.router = normal(new_matrix(dtype, EXPERTS, HIDDEN), 0.125f);
    model.router_bias = normal(new_vector(MOEBIT_DTYPE_F32, EXPERTS), 0.1f);
    assert_ok(moebit_file_create(&model.file, NULL));
    empty_model_folder();
    return model;
}

void add_tensor(const tiny_model *model, const char *name, moebit_tensor tensor)
{
    char full[256];
    snprintf(full, sizeof full, "%s%s", model->block, name);
    tensor = copy_of(tensor);
    assert_ok(moebit_file_borrow(model->file, full, &tensor, NULL));
}

static moebit_tensor rows_in(moebit_tensor stack, int expert, int64_t first, int64_t count)
{
    moebit_tensor matrix =
        moebit_tensor_2d(slice(stack, expert, 1).data, stack.dtype, stack.shape[1], stack.shape[2]);
    return slice(matrix, first, count);
}

static void add_weight(const tiny_model *model, const char *owner, const char *module,
                       moebit_tensor weight)
{
    char name[128];
    snprintf(name, sizeof name, "%s.%s.weight", owner, module);
    add_tensor(model, name, weight);
}

void add_separate_experts(const tiny_model *model, const char *gate, const char *up,
                          const char *down)
{
    for (int e = 0; e < EXPERTS; e++) {
        char owner[32];
        snprintf(owner, sizeof owner, "experts.%d", e);
        if (gate)
            add_weight(model, owner, gate, rows_in(model->w13, e, 0, WIDTH));
        add_weight(model, owner, up, rows_in(model->w13, e, WIDTH, WIDTH));
        add_weight(model, owner, down, rows_in(model->w2, e, 0, HIDDEN));
    }
}

static moebit_tensor stored_stack(moebit_tensor stack, bool transposed, bool interleaved)
{
    int64_t rows = stack.shape[1], cols = stack.rank == 3 ? stack.shape[2] : 1;
    moebit_tensor stored = transposed ? new_stack(stack.dtype, EXPERTS, cols, rows)
                                      : new_like(slice(stack, 0, EXPERTS));
    for (int64_t i = 0; i < EXPERTS * rows * cols; i++) {
        int64_t e = i / (rows * cols), row = i / cols % rows, col = i % cols;
        row = interleaved ? row % WIDTH * 2 + row / WIDTH : row;
        set(stored, 0, e * rows * cols + (transposed ? col * rows + row : row * cols + col),
            get(stack, 0, i));
    }
    return stored;
}

void add_fused_experts(const tiny_model *model, const char *gate_up, const char *down,
                       bool transposed, bool interleaved)
{
    add_tensor(model, gate_up, stored_stack(model->w13, transposed, interleaved));
    add_tensor(model, down, stored_stack(model->w2, transposed, false));
    if (interleaved) {
        add_tensor(model, "experts.gate_up_proj_bias", stored_stack(model->w13_bias, false, true));
        add_tensor(model, "experts.down_proj_bias", model->w2_bias);
    }
}

void add_shared_expert(const tiny_model *model, const char *name, bool gated)
{
    moebit_tensor gate = new_matrix(model->w13.dtype, SHARED * WIDTH, HIDDEN), up = new_like(gate);
    moebit_tensor down = new_matrix(model->w2.dtype, HIDDEN, SHARED * WIDTH);
    for (int i = 0; i < SHARED * WIDTH; i++) {
        int e = EXPERTS + i / WIDTH;
        for (int h = 0; h < HIDDEN; h++) {
            set(gate, i, h, get(model->w13, e * 2 * WIDTH + i % WIDTH, h));
            set(up, i, h, get(model->w13, e * 2 * WIDTH + WIDTH + i % WIDTH, h));
            set(down, h, i, get(model->w2, e * HIDDEN + h, i % WIDTH));
        }
    }
    if (gated)
        add_weight(model, name, "gate_proj", gate);
    add_weight(model, name, "up_proj", up);
    add_weight(model, name, "down_proj", down);
}

tiny_model new_qwen(void)
{
    tiny_model model = new_model(MOEBIT_DTYPE_BF16, "model.layers.1.mlp.");
    add_tensor(&model, "gate.weight", model.router);
    add_separate_experts(&model, "gate_proj", "up_proj", "down_proj");
    return model;
}

void write_text(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

void save_model(const tiny_model *model, const char *name, const char *config)
{
    char path[64];
    snprintf(path, sizeof path, "model/%s.safetensors", name);
    assert_ok(moebit_file_save(model->file, path, NULL));
    moebit_file_close(model->file);
    write_text("model/config.json", config);
}

void save_tokens(const char *path, const char *name, moebit_tensor x)
{
    moebit_file *file = NULL;
    assert_ok(moebit_file_create(&file, NULL));
    assert_ok(moebit_file_borrow(file, name, &x, NULL));
    assert_ok(moebit_file_save(file, path, NULL));
    moebit_file_close(file);
}

int run_moebit(const char *words, const char **messages)
{
    char line[512], *arguments[32] = {MOEBIT_COMMAND};
    snprintf(line, sizeof line, "%s", words);
    int count = 1;
    for (char *word = strtok(line, " "); word; word = strtok(NULL, " "))
        arguments[count++] = word;
    int status = 0;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr",
                                     O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child = 0;
    assert_int_equal(posix_spawn(&child, MOEBIT_COMMAND, &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    assert_int_equal(waitpid(child, &status, 0), child);
    *messages = read_text("stderr");
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

const moebit_file *imported(const char *options)
{
    char words[256];
    const char *messages = NULL;
    snprintf(words, sizeof words, "import model -o case %s", options);
    if (run_moebit(words, &messages) != 0 || run_moebit("run case -o result", &messages) != 0 ||
        *messages)
        fail_case("%s", messages);
    return opened("case");
}
