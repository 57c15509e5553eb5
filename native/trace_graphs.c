// Which backend ran each operation of a graph.
//
// A graph is reported only if it puts a kind of operation somewhere new, so the trace of a server does not grow with
// its requests. A graph that the thread has just seen costs one pass over its nodes, without a lock.
#include "trace.h"

#include <stdlib.h>
#include <string.h>

enum { RECENT = 32, MOST_GROUPS = 1024, MOST_NAMES = 64, MOST_REPORTED = 1 << 15, MOST_OPERATIONS = 512 };
enum { NODES_AHEAD = 16 };
enum kind { UNSEEN, VIEW, READS_TOKENS, OTHER };

struct graph {
    const struct api *api;
    void *scheduler;
    struct tensor **nodes;
    int count;
    int skipped_unless;  // Newer commits keep branches in a graph that they do not compute.
    int64_t tokens;
};

// Nodes that differ only in their layer's number.
struct group {
    uint64_t key;
    const char *operation, *backend, *node, *weight;
    int count;
};

struct names {
    const char *each[MOST_NAMES];
    int count;
};

struct summary {
    struct group groups[MOST_GROUPS];
    int count;
    struct names models, caches;
    bool has_weights;
};

static enum kind kind_by_name(const char *name) {
    static const char *const views[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"};
    for (size_t index = 0; index < sizeof views / sizeof *views; index++)
        if (strcmp(name, views[index]) == 0) return VIEW;
    return strcmp(name, "GET_ROWS") == 0 || strcmp(name, "MUL_MAT") == 0 ? READS_TOKENS : OTHER;
}

static _Thread_local struct {
    const struct api *api;
    unsigned char kinds[MOST_OPERATIONS];
    uint64_t recent[RECENT];
    unsigned recent_count;
} this_thread;

static enum kind kind_of(const struct api *api, unsigned op) {
    if (op >= MOST_OPERATIONS) return OTHER;
    if (this_thread.kinds[op] == UNSEEN) this_thread.kinds[op] = kind_by_name(api->ggml_op_name(op));
    return this_thread.kinds[op];
}

static bool is_computed(const struct graph *graph, const struct tensor *node) {
    return kind_of(graph->api, node->op) != VIEW && (node->flags & graph->skipped_unless) == graph->skipped_unless &&
           node->ne[0] && node->ne[1] && node->ne[2] && node->ne[3];
}

// Computing a graph pushes its nodes out of the CPU's caches, and waiting for each in turn is most of a pass.
static void prefetch(const struct tensor *node) {
    __builtin_prefetch(&node->buffer);
    __builtin_prefetch(&node->op);
    __builtin_prefetch(&node->src[0]);
}

// Also finds the number of tokens, which is the width of the first lookup or product.
static uint64_t quick_hash(struct graph *graph) {
    uint64_t hash = weights_version();
    for (int index = 0; index < graph->count; index++) {
        struct tensor *node = graph->nodes[index];
        if (index + NODES_AHEAD < graph->count) prefetch(graph->nodes[index + NODES_AHEAD]);
        if (!is_computed(graph, node)) continue;
        if (!graph->tokens && kind_of(graph->api, node->op) == READS_TOKENS) graph->tokens = node->ne[1];
        uintptr_t backend = (uintptr_t)graph->api->ggml_backend_sched_get_tensor_backend(graph->scheduler, node);
        hash = mix(mix(hash, backend + node->op), (uintptr_t)node->src[0] ^ (uintptr_t)node->buffer << 16);
    }
    return mix(hash, graph->tokens == 1);
}

static bool is_recent(uint64_t hash) {
    for (int index = 0; index < RECENT; index++)
        if (this_thread.recent[index] == hash) return true;
    this_thread.recent[this_thread.recent_count++ % RECENT] = hash;
    return false;
}

static void add_name(struct names *names, const char *name) {
    for (int index = 0; index < names->count; index++)
        if (strcmp(names->each[index], name) == 0) return;
    if (names->count == MOST_NAMES) return mark_incomplete();
    names->each[names->count++] = name;
}

// Notes whose weights and which caches a node reads. Returns the name of its first weight, or "".
static const char *add_sources(const struct api *api, const struct tensor *node, struct summary *summary) {
    const char *weight = "";
    for (int index = 0; index < TENSOR_SOURCES; index++) {
        const struct tensor *source = node->src[index];
        if (source && source->view_src) source = source->view_src;
        if (!source || !source->buffer) continue;
        bool is_weight = api->ggml_backend_buffer_get_usage(source->buffer) == USAGE_WEIGHTS;
        const char *model = model_in(source->buffer);
        if (strncmp(source->name, "cache_", strlen("cache_")) == 0 && !model) {
            if (!is_weight) add_name(&summary->caches, api->ggml_backend_buffer_name(source->buffer));
            continue;
        }
        if (model) add_name(&summary->models, model);
        summary->has_weights |= is_weight || model;
        // The scheduler names its copy of a tensor BACKEND#NAME#NUMBER.
        bool is_copy = strchr(source->name, '#') && strstr(source->name, ".weight");
        if (!*weight && (is_weight || model || is_copy)) weight = source->name;
    }
    return weight;
}

static uint64_t mix_without_digits(uint64_t hash, const char *text) {
    for (; *text; text++)
        if (*text < '0' || *text > '9') hash = mix(hash, (unsigned char)*text);
    return mix(hash, 256);
}

static void add_node(const struct graph *graph, struct tensor *node, struct summary *summary) {
    const struct api *api = graph->api;
    void *backend = api->ggml_backend_sched_get_tensor_backend(graph->scheduler, node);
    if (!backend) return mark_incomplete();
    struct group fresh = {
        .operation = api->ggml_op_desc(node),
        .backend = api->ggml_backend_name(backend),
        .node = node->name,
        .weight = add_sources(api, node, summary),
    };
    fresh.key = mix_text(mix_text(0, fresh.operation), fresh.backend);
    fresh.key = mix_without_digits(mix_without_digits(fresh.key, fresh.node), fresh.weight);
    int index = 0;
    while (index < summary->count && summary->groups[index].key != fresh.key) index++;
    if (index == MOST_GROUPS) return mark_incomplete();
    if (index == summary->count) summary->groups[summary->count++] = fresh;
    summary->groups[index].count++;
}

// A set of hashes. When it is full, all is new, and the limit on the trace's size ends the reports.
static bool is_new(uint64_t key) {
    static uint64_t reported[2 * MOST_REPORTED];
    static int count;
    size_t index = (key |= 1) / 2 % (2 * MOST_REPORTED);
    for (; reported[index]; index = (index + 1) % (2 * MOST_REPORTED))
        if (reported[index] == key) return false;
    if (count < MOST_REPORTED) reported[index] = key, count++;
    return true;
}

static bool has_news(const struct graph *graph, const struct summary *summary) {
    uint64_t scope = graph->tokens == 1;
    for (int index = 0; index < summary->models.count; index++) scope += mix_text(0, summary->models.each[index]);
    for (int index = 0; index < summary->caches.count; index++) scope += mix_text(1, summary->caches.each[index]);
    bool found = false;
    for (int index = 0; index < summary->count; index++) found |= is_new(mix(scope, summary->groups[index].key));
    return found;
}

static void write_names(FILE *out, const char *key, const struct names *names) {
    fprintf(out, ",\"%s\":[", key);
    for (int index = 0; index < names->count; index++) write_string(out, index ? "," : "", names->each[index]);
    fputc(']', out);
}

static void report(const struct graph *graph, const struct summary *summary) {
    struct lines lines;
    if (!begin_lines(&lines)) return;
    const char *phase = graph->tokens == 1 ? "decode" : "prompt";
    fprintf(lines.file, "{\"graph\":\"%s\",\"tokens\":%lld", phase, (long long)graph->tokens);
    write_names(lines.file, "kv_cache", &summary->caches);
    write_names(lines.file, "models", &summary->models);
    fprintf(lines.file, ",\"groups\":%d}\n", summary->count);
    for (const struct group *group = summary->groups; group < summary->groups + summary->count; group++) {
        write_string(lines.file, "{\"operation\":", group->operation);
        write_string(lines.file, ",\"backend\":", group->backend);
        fprintf(lines.file, ",\"count\":%d", group->count);
        write_string(lines.file, ",\"node\":", group->node);
        write_string(lines.file, ",\"weight\":", group->weight);
        fputs("}\n", lines.file);
    }
    append_lines(&lines);
    ask_for_examination(summary->models.count ? summary->models.each[0] : "");
}

// If FLAG_COMPUTE has got another meaning, operations that did run would be left out. A graph that has no product at
// all proves nothing: one that shifts the KV cache reads the RoPE factors, which are weights.
static bool skips_every_product(const struct graph *graph) {
    bool has_product = false;
    for (int index = 0; graph->skipped_unless && index < graph->count; index++) {
        const struct tensor *node = graph->nodes[index];
        if (strncmp(graph->api->ggml_op_name(node->op), "MUL_MAT", strlen("MUL_MAT")) != 0) continue;
        if (node->flags & FLAG_COMPUTE) return false;
        has_product = true;
    }
    return has_product;
}

// Only once the graph has been computed is it certain that the scheduler has placed it.
static void inspect(const void *caller, void *scheduler, void *computed) {
    static struct summary summary;
    const struct api *api = api_of(caller);
    if (!api) return;
    if (this_thread.api != api) memset(&this_thread, 0, sizeof this_thread), this_thread.api = api;
    struct graph graph = {api, scheduler, api->ggml_graph_nodes(computed), api->ggml_graph_n_nodes(computed), 0, 0};
    for (int index = 0; index < graph.count && !graph.skipped_unless; index++)
        graph.skipped_unless = graph.nodes[index]->flags & FLAG_COMPUTE;
    if (is_recent(quick_hash(&graph)) || !lock()) return;
    report_open_loads();
    if (skips_every_product(&graph))
        mark_incomplete_because("the tracer cannot tell which operations ran: ggml marked no matrix product");
    summary.count = summary.models.count = summary.caches.count = summary.has_weights = 0;
    for (int index = 0; index < graph.count; index++)
        if (is_computed(&graph, graph.nodes[index])) add_node(&graph, graph.nodes[index], &summary);
    // A graph without weights, such as one that shifts the KV cache, is no run of a model.
    if (summary.has_weights && has_news(&graph, &summary)) report(&graph, &summary);
    unlock();
}

WRAPPER(int, ggml_backend_sched_graph_compute_async, (void *scheduler, void *graph)) {
    int status = WRAPPED(ggml_backend_sched_graph_compute_async)(scheduler, graph);
    if (status == 0) inspect(CALLER, scheduler, graph);
    return status;
}

// mtmd calls this one. Whether its own call of the other is wrapped depends on how ggml was linked.
WRAPPER(int, ggml_backend_sched_graph_compute, (void *scheduler, void *graph)) {
    int status = WRAPPED(ggml_backend_sched_graph_compute)(scheduler, graph);
    if (status == 0) inspect(CALLER, scheduler, graph);
    return status;
}
