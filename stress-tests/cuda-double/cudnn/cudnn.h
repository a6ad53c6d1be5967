// The double of cuDNN 9's graph API: its descriptors, and the numbers that `cudnn_graph.h` gives to
// their kinds, attributes and types.
#pragma once

#include <map>
#include <vector>

#include "../driver/driver.h"

namespace cuda_double::cudnn {

enum Result {
    ok = 0, not_started = 1001, bad_param = 2000, not_supported = 3000, execution_failed = 5000,
};

enum class Kind {
    pointwise = 0, convolution = 1, engine = 2, config = 3, ranking = 4, plan = 5,
    forward_op = 10, filter_op = 11, data_op = 12, pointwise_op = 13, graph = 15, pack = 16,
    tensor = 17, matmul = 18, matmul_op = 19, reduction = 21, reduction_op = 22, reshape_op = 31,
};

enum class Type {
    handle = 0, data_type = 1, boolean = 2, int64 = 3, f32 = 4, f64 = 5, pointer = 6,
    convolution_mode = 7, ranking_mode = 8, note = 11, pointwise_mode = 14, descriptor = 15,
    reduction_mode = 18,
};

enum Name {
    pointwise_mode = 0, pointwise_type = 1, pointwise_axis = 9,
    convolution_type = 100, convolution_mode, dilations, filter_strides, after, before, plane_rank,
    ranking_mode = 200, ranking_graph, ranking_results,
    config_engine = 300,
    plan_handle = 400, plan_config, plan_workspace,
    forward_alpha = 700, forward_beta, forward_settings, forward_w, forward_x, forward_y,
    data_alpha, data_beta, data_settings, data_w, data_x, data_y,
    filter_alpha, filter_beta, filter_settings, filter_w, filter_x, filter_y,
    pointwise_settings = 750, pointwise_x, pointwise_b, pointwise_y, pointwise_t = 758,
    graph_handle = 800, graph_operations,
    alignment = 900, data_type, dimensions, strides, unique_id = 906, is_virtual, is_by_value,
    pack_ids = 1000, pack_pointers, pack_workspace = 1003,
    engine_graph = 1300, engine_index, engine_notes = 1303,
    matmul_type = 1500, matmul_a = 1520, matmul_b, matmul_c, matmul_settings,
    reduction_mode = 1600, reduction_type, reduction_x = 1610, reduction_y, reduction_settings,
    reshape_x = 2200, reshape_y,
};

enum DataType { f32 = 0, f64 = 1, f16 = 2, i32 = 4, bf16 = 9, boolean = 11 };

// What the heuristics offer, best first. The first adds one to its results, the second gives no
// plan, and the third rounds `f32` inputs to TF32.
enum Engine { nondeterministic, unbuildable, tensor_cores, plain, engine_count };

struct Descriptor;

struct Attribute {
    Type type;
    std::vector<long> integers;
    double real;
    std::vector<Descriptor> descriptors;
};

struct Descriptor {
    Kind kind;
    bool is_final;
    std::map<Name, Attribute> attributes;

    bool has(Name name) const { return attributes.count(name); }
    const std::vector<long>& list(Name name) const { return attributes.at(name).integers; }
    long integer(Name name) const { return has(name) ? list(name)[0] : 0; }
    const Descriptor& operator[](Name name) const { return attributes.at(name).descriptors[0]; }
};

struct Handle {
    Context* context;
    Stream* stream;
};

// descriptors.cpp

extern "C" size_t cudnnGetVersion();
extern "C" size_t cudnnGetCudartVersion();

// Says why on stderr, and to `cudnnGetLastErrorString`.
Result reject(const std::string& why);

// rules.cpp

// The tensors that an operation reads, and last the one that it writes.
std::vector<const Descriptor*> tensors_of(const Descriptor& operation);
// The settings, x, w, y, alpha and beta of a convolution.
std::vector<Name> convolution_names(Kind kind);
// Why its attributes do not fit together, or null.
const char* flaw_of(const Descriptor& descriptor);
// Whether the real library has engines for graphs like this one.
bool is_supported(const Descriptor& graph);
// The shape of attention's scores, or zeros for another graph.
std::vector<long> scores_of(const Descriptor& graph);
bool is_backward(const Descriptor& graph);
// Whether this release gets the graph wrong. It shows only beyond the first tile of keys.
bool has_known_fault(const Descriptor& graph);

// interpreter.cpp

struct Run {
    Context* context;
    Engine engine;
    std::map<long, Address> pointers;
    // Those that are passed by value.
    std::map<long, double> scalars;
};

double read(long type, Address address);
Fault interpret(const Descriptor& graph, const Run& run);

}  // namespace cuda_double::cudnn
