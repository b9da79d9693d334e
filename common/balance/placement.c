/* Rebalancing has three steps, in fp32: pack the groups of experts onto the nodes, give each spare
 * slot of a node to its expert with the largest load per replica, and pack the node's slots onto
 * its ranks. To pack is to fill bins with equally many items: by falling weight, each goes to the
 * lightest bin with room. Ties go to the lower index, and with one item a bin, item i goes to i. */
#include "common/balance/placement.h"

#include <stdlib.h>

typedef struct item {
    float weight;
    int32_t index;
} item;

typedef struct bin {
    float weight;
    int32_t count;
} bin;

/* Each array has room for an entry per slot. */
typedef struct scratch {
    item *items;
    bin *bins;
    int32_t *groups;          /* node by node, in order of arrival */
    moebit_replica *replicas; /* of one node, in order of creation */
    int32_t *counts;          /* of each expert's replicas */
} scratch;

static int heaviest_first(const void *left, const void *right)
{
    const item *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight) - (a->weight > b->weight)
                                  : a->index - b->index;
}

/* Fills the bins with equally many of work->items, and gives each item's index with its place:
 * bin by bin, in order of arrival. */
static void pack(const scratch *work, int32_t count, int32_t bin_count, int32_t *indices)
{
    const int32_t room = count / bin_count;
    bin *bins = work->bins;
    for (int32_t i = 0; i < bin_count; i++)
        bins[i] = (bin){0, 0};
    if (room > 1)
        qsort(work->items, (size_t)count, sizeof *work->items, heaviest_first);
    for (int32_t i = 0; i < count; i++) {
        int32_t lightest = 0;
        for (int32_t other = 1; other < bin_count; other++)
            if (bins[lightest].count == room ||
                (bins[other].count < room && bins[other].weight < bins[lightest].weight))
                lightest = other;
        bins[lightest].weight += work->items[i].weight;
        indices[lightest * room + bins[lightest].count++] = work->items[i].index;
    }
}

static void place_groups(const moebit_cluster *cluster, const float *loads, const scratch *work)
{
    const int32_t size = cluster->experts / cluster->groups;
    for (int32_t group = 0; group < cluster->groups; group++) {
        work->items[group] = (item){0, group};
        for (int32_t i = 0; i < size; i++)
            work->items[group].weight += loads[group * size + i];
    }
    pack(work, cluster->groups, cluster->nodes, work->groups);
}

static float replica_load(const float *loads, const scratch *work, int32_t replica)
{
    const int32_t expert = work->replicas[replica].expert;
    return loads[expert] / (float)work->counts[expert];
}

static void replicate(const moebit_cluster *cluster, const float *loads, int32_t node,
                      const scratch *work)
{
    const int32_t size = cluster->experts / cluster->groups,
                  own = cluster->experts / cluster->nodes;
    for (int32_t i = 0; i < own; i++) {
        const int32_t expert = work->groups[(node * own + i) / size] * size + i % size;
        work->replicas[i] = (moebit_replica){expert, work->counts[expert]++};
    }
    for (int32_t next = own; next < cluster->slots / cluster->nodes; next++) {
        int32_t busiest = 0;
        for (int32_t i = 1; i < own; i++)
            if (replica_load(loads, work, i) > replica_load(loads, work, busiest))
                busiest = i;
        const int32_t expert = work->replicas[busiest].expert;
        work->replicas[next] = (moebit_replica){expert, work->counts[expert]++};
    }
}

bool moebit_place_replicas(const moebit_cluster *cluster, const float *loads, moebit_replica *slots)
{
    const size_t most = (size_t)cluster->slots;
    const int32_t node_slots = cluster->slots / cluster->nodes;
    const scratch work = {calloc(most, sizeof(item)), calloc(most, sizeof(bin)),
                          calloc(most, sizeof(int32_t)), calloc(most, sizeof(moebit_replica)),
                          calloc(most, sizeof(int32_t))};
    int32_t *order = calloc(most, sizeof *order);
    const bool allocated =
        work.items && work.bins && work.groups && work.replicas && work.counts && order;
    if (allocated)
        place_groups(cluster, loads, &work);
    for (int32_t node = 0; allocated && node < cluster->nodes; node++) {
        replicate(cluster, loads, node, &work);
        for (int32_t i = 0; i < node_slots; i++)
            work.items[i] = (item){replica_load(loads, &work, i), i};
        pack(&work, node_slots, cluster->ranks / cluster->nodes, order);
        for (int32_t i = 0; i < node_slots; i++)
            slots[node * node_slots + i] = work.replicas[order[i]];
    }
    free(work.items);
    free(work.bins);
    free(work.groups);
    free(work.replicas);
    free(work.counts);
    free(order);
    return allocated;
}
