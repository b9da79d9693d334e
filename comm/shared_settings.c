/* The shapes and options of the layer on which the ranks must agree. */
#include "comm/layer.h"

static void agree_on_origin(moebit_comm *comm, const moebit_weights_origin *origin)
{
    moebit_agree(comm, "the whole layer's intermediate size", origin->intermediate);
    moebit_agree_choice(comm, "the weights' layout", "weight_layout", (int)origin->layout);
    moebit_agree_choice(comm, "scale_terms", "scale_terms", (int)origin->scale_terms);
    moebit_agree_real(comm, "swiglu_alpha", origin->swiglu_alpha);
    moebit_agree_real(comm, "swiglu_beta", origin->swiglu_beta);
    moebit_agree_real(comm, "swiglu_limit", origin->swiglu_limit);
    moebit_agree_real(comm, "situ_beta", origin->situ_beta);
    moebit_agree_real(comm, "situ_linear_beta", origin->situ_linear_beta);
}

static void agree_on_weights(moebit_comm *comm, const moebit_weights *weights, bool sliced)
{
    moebit_agree_choice(comm, "format", "format", (int)weights->w13.plain.format);
    moebit_agree_choice(comm, "act_format", "format", (int)weights->act_format);
    moebit_agree_choice(comm, "the activation", "activation", (int)weights->activation);
    moebit_agree(comm, "per_token_scale", weights->per_token_scale);
    moebit_agree(comm, "num_shared_experts", weights->shared_experts);
    moebit_agree(comm, "whether there is w13_bias", weights->w13_bias != NULL);
    if (!sliced) {
        moebit_agree(comm, "the intermediate size", weights->intermediate);
        moebit_agree(comm, "whether there is w2_bias", weights->w2_bias != NULL);
    }
    moebit_agree(comm, "whether the weights were cut from a whole layer",
                 weights->origin.ranks > 0);
    agree_on_origin(comm, &weights->origin);
}

static void agree_on_router(moebit_comm *comm, const moebit_route_args *route)
{
    moebit_agree_choice(comm, "the routing method", "routing_method", (int)route->method);
    moebit_agree_choice(comm, "scoring", "scoring", (int)route->scoring);
    moebit_agree_choice(comm, "logits_dtype", "precision", (int)route->logits_dtype);
    moebit_agree(comm, "whether there is gate_bias", moebit_present(&route->gate_bias));
    moebit_agree(comm, "whether there is routing_bias", moebit_present(&route->routing_bias));
    moebit_agree(comm, "n_group", route->n_group);
    moebit_agree(comm, "topk_group", route->topk_group);
    moebit_agree(comm, "renormalize", route->renormalize);
    moebit_agree_real(comm, "routed_scaling_factor", route->routed_scaling_factor);
    moebit_agree_real(comm, "logit_scale", route->logit_scale);
    moebit_agree_real(comm, "logit_softcap", route->logit_softcap);
    moebit_agree(comm, "group_keys", route->group_keys);
    moebit_agree_real(comm, "gate_norm_eps", route->gate_norm_eps);
    moebit_agree(comm, "whether there is gate_norm_weight",
                 moebit_present(&route->gate_norm_weight));
    moebit_agree(comm, "whether there is per_expert_scale",
                 moebit_present(&route->per_expert_scale));
    moebit_agree(comm, "whether there is hash_table", moebit_present(&route->hash_table));
}

void moebit_agree_on_layer(moebit_comm *comm, moebit_layer_call *call)
{
    const moebit_moe_plan *plan = &call->plan;
    const moebit_rank_share *rank_share = &call->rank_share;
    moebit_agree_choice(comm, "the scheme", "scheme", (int)rank_share->parallel.scheme);
    moebit_agree(comm, "tp_size", rank_share->slices);
    moebit_agree(comm, "fp8_combine", rank_share->parallel.fp8_combine);
    moebit_agree(comm, "rank_input_scales", rank_share->parallel.rank_input_scales);
    moebit_agree(comm, "token_threshold", rank_share->parallel.token_threshold);
    if (!rank_share->dispatches || rank_share->gathers)
        moebit_agree(comm, "the number of tokens", plan->tokens);
    moebit_agree(comm, "num_experts", plan->num_experts);
    moebit_agree(comm, "whether there are shared weights", call->shared_apart);
    moebit_agree(comm, "top_k", plan->top_k);
    agree_on_weights(comm, plan->args.weights, rank_share->slices > 1);
    moebit_agree_choice(comm, "router_weight_on_input", "router_weight_on_input",
                        (int)plan->args.router_weight_on_input);
    moebit_agree(comm, "the number of experts that have replicas", plan->replicas.experts);
    moebit_agree(comm, "whether there is a router", plan->args.route != NULL);
    if (plan->args.route)
        agree_on_router(comm, &call->route);
    moebit_settle_reduction(comm, &call->reduction, &plan->finalize);
}
