#include "io/checkpoint/config.h"

#include <stdio.h>
#include <stdlib.h>

static json_t *member_object(const json_t *object, const char *key)
{
    json_t *member = json_object_get(object, key);
    return json_is_object(member) ? member : NULL;
}

moebit_config moebit_config_of(const moebit_checkpoint *checkpoint, const char *prefix)
{
    json_t *file = moebit_checkpoint_config_file(checkpoint);
    moebit_config config = {.outer = file};
    json_t *thinker = member_object(file, "thinker_config");
    if (thinker) {
        json_t *talker = member_object(file, "talker_config");
        config.outer = talker && prefix && moebit_starts_with(prefix, "talker") ? talker : thinker;
    }
    static const char *const nests[] = {"text_config", "llm_config", "language_config"};
    for (size_t i = 0; i < sizeof nests / sizeof *nests && !config.text; i++)
        config.text = member_object(config.outer, nests[i]);
    return config;
}

moebit_config moebit_config_of_layer(moebit_config config, int64_t layer)
{
    json_t *layers = moebit_config_get(&config, "per_layer_config");
    config.layer = layer;
    /* The indices are padded with zeros. */
    for (void *at = json_object_iter(layers); at; at = json_object_iter_next(layers, at))
        if (strtoll(json_object_iter_key(at), NULL, 10) == layer)
            config.of_layer = json_object_iter_value(at);
    return config;
}

json_t *moebit_config_get(const moebit_config *config, const char *key)
{
    json_t *own = json_object_get(config->of_layer, key);
    json_t *nested = own ? own : json_object_get(config->text, key);
    json_t *outer = json_object_get(config->outer, key);
    return outer && !own && (!nested || json_is_null(nested)) ? outer : nested;
}
