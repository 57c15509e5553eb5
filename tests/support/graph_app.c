// A program that has ggml compute one small graph with a weight. Its argument is the graph:
//
//   product     a matrix product and a sum
//   shift       only a multiplication by the weight, as the graph that shifts the KV cache has only RoPE
//   unmarked    like `product`, but only the sum has the flag that means "computed"
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-cpu.h"

int main(int count, char **args) {
    struct ggml_init_params params = {1 << 20, NULL, true};
    struct ggml_context *weights = ggml_init(params), *nodes = ggml_init(params);
    ggml_backend_t backend = ggml_backend_cpu_init();
    struct ggml_tensor *weight = ggml_new_tensor_2d(weights, GGML_TYPE_F32, 4, 4);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(weights, backend);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    struct ggml_tensor *input = ggml_new_tensor_2d(nodes, GGML_TYPE_F32, 4, 4);
    bool is_shift = !strcmp(args[1], "shift");
    struct ggml_tensor *first = is_shift ? ggml_mul(nodes, input, weight) : ggml_mul_mat(nodes, weight, input);
    struct ggml_cgraph *graph = ggml_new_graph(nodes);
    ggml_build_forward_expand(graph, ggml_add(nodes, first, input));
    if (!strcmp(args[1], "unmarked")) first->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    return ggml_backend_sched_graph_compute(ggml_backend_sched_new(&backend, NULL, 1, 64, false, false), graph);
}
