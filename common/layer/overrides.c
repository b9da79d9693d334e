#include "common/layer/overrides.h"

#include "common/options/overrides.h"
#include "common/options/presets.h"

static moebit_expert_traits traits_of(const moebit_weights *weights)
{
    if (!weights)
        return (moebit_expert_traits){0};
    return (moebit_expert_traits){weights->w13.plain.format, weights->act_format,
                                  weights->activation,       weights->per_token_scale,
                                  weights->w13_bias != NULL, weights->w2_bias != NULL};
}

/* The layer's numerics serve every stage, so a stage's own may only repeat them. */
static bool expect_the_layers(moebit_context *context, const char *stage,
                              const moebit_numerics *own, const moebit_numerics *layers)
{
    moebit_numerics first, second;
    if (!own || own == layers)
        return true;
    return moebit_resolve(context, own, &first) && moebit_resolve(context, layers, &second) &&
           (memcmp(&first, &second, sizeof first) == 0 ||
            moebit_invalid(context, "the numerics of %s have no effect; give them to the layer",
                           stage));
}

bool moebit_moe_check_overrides(moebit_context *context, const moebit_moe_args *args)
{
    moebit_route_args route;
    moebit_finalize_args finalize;
    moebit_numerics numerics;
    moebit_route_defaults(&route, sizeof route);
    moebit_finalize_defaults(&finalize, sizeof finalize);
    if ((args->route && !moebit_adopt(context, &route, sizeof route, args->route)) ||
        (args->finalize && !moebit_adopt(context, &finalize, sizeof finalize, args->finalize)) ||
        !expect_the_layers(context, "route", route.numerics, args->numerics) ||
        !expect_the_layers(context, "finalize", finalize.numerics, args->numerics))
        return false;
    if (!args->weights || !moebit_has_overrides(args->numerics))
        return true;
    const moebit_layer_traits layer = {args,
                                       args->route ? &route : NULL,
                                       &finalize,
                                       traits_of(args->weights),
                                       traits_of(args->shared),
                                       traits_of(args->latent),
                                       args->weights->shared_experts > 0};
    return moebit_resolve(context, args->numerics, &numerics) &&
           moebit_expect_overrides_read(context, args->numerics, &numerics,
                                        moebit_options_of_layer(&numerics, &layer));
}
