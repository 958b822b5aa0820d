// Bindings for the operations of a forward pass. Each checks its shapes, then shares out its rows.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../cache.h"
#include "../delta_net.h"
#include "../experts.h"
#include "arrays.h"

namespace nanobind::detail {

// Python gives these structs as tuples of their fields.
template <class Struct, class... Fields>
struct from_tuple {
  NB_TYPE_CASTER(Struct, const_name("tuple"))

  bool from_python(handle source, uint8_t flags, cleanup_list* cleanup) noexcept {
    make_caster<std::tuple<Fields...>> fields;
    if (!fields.from_python(source, flags, cleanup)) return false;
    value = std::apply([](Fields... each) { return Struct{each...}; },
                       fields.operator std::tuple<Fields...>());
    return true;
  }
};

template <>
struct type_caster<halfbyte::Heads> : from_tuple<halfbyte::Heads, int, int, int, int> {};
template <>
struct type_caster<halfbyte::QueryScaling> : from_tuple<halfbyte::QueryScaling, float, int> {};
template <>
struct type_caster<halfbyte::Activation>
    : from_tuple<halfbyte::Activation, float, float, float, float, bool> {};
template <>
struct type_caster<halfbyte::Routing> : from_tuple<halfbyte::Routing, int, bool, float> {};

}  // namespace nanobind::detail

namespace halfbyte {
namespace {

size_t qkv_width(Heads heads) {
  require(heads.query > 0 && heads.kv >= 0 && heads.latent >= 0 && heads.dim > heads.latent,
          "the heads are not valid");
  return row_width(heads);
}

void linear(Device& device, const Linear& weights, const Input& x, const Output& out) {
  require_shape(x, x.shape(0), weights.inputs());
  require_shape(out, x.shape(0), weights.outputs());
  weights.multiply(device, x.data(), x.shape(0), out.data());
}

void grouped_linear(Device& device, const GroupedLinear& weights, const Input& x,
                    const Output& out) {
  require_shape(x, x.shape(0), int64_t{weights.groups()} * weights.inputs());
  require_shape(out, x.shape(0), int64_t{weights.groups()} * weights.outputs());
  weights.multiply(device, x.data(), x.shape(0), out.data());
}

void mix_experts(Device& device, const GroupedLinear& gate_up, const GroupedLinear& down,
                 Routing routing, const Activation& activation, const GroupedLinear* outliers,
                 const std::optional<Floats>& scales, const Input& x, const Input& logits,
                 const std::optional<Input>& large, const Output& out) {
  const size_t tokens = x.shape(0);
  require_shape(x, tokens, gate_up.inputs());
  require_shape(logits, tokens, gate_up.groups());
  require_shape(out, tokens, down.outputs());
  require(!outliers == !large, "large inputs and their columns come together");
  if (large) require_shape(*large, tokens, outliers->inputs());
  require(!scales || std::ssize(*scales) == gate_up.groups(), "each expert has one scale");
  Experts{gate_up, down, routing, activation, outliers, scales ? scales->data() : nullptr}.mix(
      device, x.data(), logits.data(), large ? large->data() : nullptr, tokens, out.data());
}

void embed(Device& device, const Linear& table, const Indices& ids, const Output& out) {
  require_shape(out, ids.size(), table.inputs());
  table.read_rows(device, span_of(ids), out.data());
}

void add_rms_norm(Device& device, const std::optional<Input>& x, const Floats& weight, float eps,
                  const Output& residual, const Output& out) {
  const size_t tokens = residual.shape(0), width = weight.size();
  if (x) require_shape(*x, tokens, width);
  require_shape(residual, tokens, width);
  require_shape(out, tokens, width);
  device.pool.for_each(tokens, tokens * width, [&](int64_t t) {
    float* row = residual.data() + t * width;
    if (x) device.kernels.add(row, x->data() + t * width, width);
    device.kernels.rms_norm(row, weight.data(), eps, width, out.data() + t * width);
  });
}

void layer_norm(Device& device, const Input& x, const Floats& weight, const Floats& bias, float eps,
                const Output& out) {
  const size_t tokens = x.shape(0), width = weight.size();
  require_shape(x, tokens, width);
  require_shape(out, tokens, width);
  require(bias.size() == width, "a norm's bias has the wrong size");
  device.pool.for_each(tokens, 2 * tokens * width, [&](int64_t t) {
    float* row = out.data() + t * width;
    device.kernels.center(x.data() + t * width, width, row);
    device.kernels.rms_norm(row, weight.data(), eps, width, row);
    device.kernels.add(row, bias.data(), width);
  });
}

// Rows twice as wide as `out`'s are a gate and what it multiplies.
void activate(Device& device, const Activation& how, const Input& x, const Output& out) {
  const size_t tokens = out.shape(0), width = out.shape(1);
  const bool gated = x.shape(1) != width;
  require_shape(x, tokens, gated ? 2 * width : width);
  device.pool.for_each(tokens, 4 * tokens * width, [&](int64_t t) {
    const float* gate = x.data() + t * x.shape(1);
    device.kernels.activate(how, gate, gated ? gate + width : nullptr, width,
                            out.data() + t * width);
  });
}

// `gate` has one column, or else begins with one for each of `x`'s.
void sigmoid_gate(Device& device, const Input& gate, const Output& x) {
  const size_t tokens = x.shape(0), width = x.shape(1), gates = gate.shape(1);
  require_shape(gate, tokens, gates == 1 ? 1 : std::max(gates, width));
  device.pool.for_each(tokens, 4 * tokens * width, [&](int64_t t) {
    device.kernels.sigmoid_gate(x.data() + t * width, gate.data() + t * gates, gates == 1, width);
  });
}

void softcap(Device& device, float limit, const Output& x) {
  constexpr int64_t kRun = 8192;  // one row of logits is worth sharing out
  const int64_t size = x.size();
  device.pool.for_each((size + kRun - 1) / kRun, 4 * size, [&](int64_t run) {
    device.kernels.softcap(x.data() + run * kRun, limit, std::min(kRun, size - run * kRun));
  });
}

// Calls body(token, head number, head) for each query head, then each key head, less their latents.
template <class Body>
void for_query_and_key_heads(Device& device, const Output& qkv, Heads heads, const Body& body) {
  require_shape(qkv, qkv.shape(0), qkv_width(heads));
  device.pool.for_each(qkv.shape(0), qkv.size(), [&](int64_t t) {
    const int count = heads.query + heads.kv;
    float* row = qkv.data() + t * qkv.shape(1) + count * heads.latent;
    for (int h = 0; h < count; ++h) body(t, h, row + h * (heads.dim - heads.latent));
  });
}

void norm_heads(Device& device, Heads heads, const Floats& query_weight, const Floats& key_weight,
                float eps, bool values, const Output& qkv) {
  require(
      std::ssize(query_weight) == heads.dim && std::ssize(key_weight) == heads.dim && !heads.latent,
      "a head's norm has the wrong size");
  const std::vector<float> ones(values ? heads.dim : 0, 1.0f);
  for_query_and_key_heads(device, qkv, heads, [&](int64_t, int h, float* head) {
    device.kernels.rms_norm(head, (h < heads.query ? query_weight : key_weight).data(), eps,
                            heads.dim, head);
    if (!values || h < heads.query) return;
    float* value = head + heads.kv * heads.dim;
    device.kernels.rms_norm(value, ones.data(), eps, heads.dim, value);
  });
}

void rope(Device& device, Heads heads, const Input& cos, const Input& sin, const Output& qkv) {
  const int half = (heads.dim - heads.latent) / 2;
  require_shape(cos, qkv.shape(0), half);
  require_shape(sin, qkv.shape(0), half);
  for_query_and_key_heads(device, qkv, heads, [&](int64_t t, int, float* head) {
    device.kernels.rotate(head, cos.data() + t * half, sin.data() + t * half, half);
  });
}

void attend(Device& device, Cache& cache, int layer, const Indices& positions,
            const Indices& starts, const Array<const int32_t, 2>& block_tables, int window,
            float scale, QueryScaling query_scaling, const std::optional<Floats>& sinks,
            const std::optional<Array<const int32_t, 2>>& spans, const Input& qkv,
            const Output& out) {
  const Heads heads = cache.heads();
  const size_t queries = heads.query * heads.dim;
  const bool stores = qkv.shape(1) != queries;
  require_shape(qkv, positions.size(), stores ? qkv_width(heads) : queries);
  require_shape(out, positions.size(), output_width(heads));
  require(!sinks || std::ssize(*sinks) == heads.query, "each query head has one sink");
  Batch batch{span_of(positions), span_of(starts), span_of(block_tables),
              block_tables.shape_ptr()[1]};
  if (spans) batch.spans = span_of(*spans);
  const Attention how{window, scale, sinks ? sinks->data() : nullptr, stores, query_scaling};
  cache.attend(device, layer, batch, how, qkv.data(), out.data());
}

void delta_net(Device& device, int heads, int key_heads, int key_dim, int value_dim, int taps,
               float eps, const Floats& convolution, const Floats& log_decay,
               const Floats& time_bias, const Floats& norm,
               const nb::ndarray<float, nb::ndim<2>, nb::device::cpu>& states,
               const Indices& starts, const Array<const int32_t, 2>& slots, const Input& qkvz,
               const Input& gates, const Output& out) {
  const DeltaNet net{heads, key_heads,          key_dim,          value_dim,        taps,
                     eps,   convolution.data(), log_decay.data(), time_bias.data(), norm.data()};
  require_shape(states, states.shape(0), state_values(net));
  const int64_t tokens = qkvz.shape(0), values = int64_t{heads} * value_dim,
                channels = int64_t{2} * key_heads * key_dim + values;
  require(std::ssize(convolution) == channels * taps && std::ssize(log_decay) == heads &&
              std::ssize(time_bias) == heads && std::ssize(norm) == value_dim &&
              states.stride(1) == 1,
          "a recurrent layer's tensor has the wrong shape");
  require_shape(qkvz, tokens, channels + values);
  require_shape(gates, tokens, 2 * heads);
  require_shape(slots, tokens, 2);
  require_shape(out, tokens, values);
  run_delta_net(device, net, {states.data(), states.shape_ptr()[0], states.stride(0)},
                span_of(starts), span_of(slots), qkvz.data(), gates.data(), out.data());
}

void release(Cache& cache, const std::vector<int>& blocks) {
  for (const int block : blocks) cache.release(block);
}

void copy(Cache& cache, const std::vector<int>& sources, const std::vector<int>& targets) {
  require(sources.size() == targets.size(), "each source has one target");
  for (size_t i = 0; i < sources.size(); ++i) cache.copy(sources[i], targets[i]);
}

}  // namespace

void bind_operations(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  nb::class_<Cache>(module, "Cache")
      .def(nb::init<int, Heads, int, int>())
      .def_static("block_bytes", &Cache::block_bytes)
      .def("release", release, "blocks"_a)
      .def("copy", copy, "sources"_a, "targets"_a);

  nb::class_<GroupedLinear>(module, "GroupedLinear")
      .def(nb::init<std::vector<Linear>>())
      .def_prop_ro("groups", &GroupedLinear::groups)
      .def_prop_ro("outputs", &GroupedLinear::outputs);

  module.def("linear", linear, "device"_a, "weights"_a, "x"_a, "out"_a.noconvert(), unlocked);
  module.def("grouped_linear", grouped_linear, "device"_a, "weights"_a, "x"_a, "out"_a.noconvert(),
             unlocked);
  module.def("mix_experts", mix_experts, "device"_a, "gate_up"_a, "down"_a, "routing"_a,
             "activation"_a, "outliers"_a.none(), "scales"_a.none(), "x"_a, "logits"_a,
             "large"_a.none(), "out"_a.noconvert(), unlocked);
  module.def("embed", embed, "device"_a, "table"_a, "ids"_a, "out"_a.noconvert());
  module.def("add_rms_norm", add_rms_norm, "device"_a, "x"_a.none(), "weight"_a, "eps"_a,
             "residual"_a.noconvert(), "out"_a.noconvert());
  module.def("layer_norm", layer_norm, "device"_a, "x"_a, "weight"_a, "bias"_a, "eps"_a,
             "out"_a.noconvert());
  module.def("activate", activate, "device"_a, "activation"_a, "x"_a, "out"_a.noconvert());
  module.def("sigmoid_gate", sigmoid_gate, "device"_a, "gate"_a, "x"_a.noconvert());
  module.def("delta_net", delta_net, "device"_a, "heads"_a, "key_heads"_a, "key_dim"_a,
             "value_dim"_a, "taps"_a, "eps"_a, "convolution"_a, "log_decay"_a, "time_bias"_a,
             "norm"_a, "states"_a.noconvert(), "starts"_a, "slots"_a, "qkvz"_a, "gates"_a,
             "out"_a.noconvert(), unlocked);
  module.def("softcap", softcap, "device"_a, "limit"_a, "x"_a.noconvert());
  module.def("norm_heads", norm_heads, "device"_a, "heads"_a, "query_weight"_a, "key_weight"_a,
             "eps"_a, "values"_a, "qkv"_a.noconvert());
  module.def("rope", rope, "device"_a, "heads"_a, "cos"_a, "sin"_a, "qkv"_a.noconvert());
  module.def("attend", attend, "device"_a, "cache"_a, "layer"_a, "positions"_a, "starts"_a,
             "block_tables"_a, "window"_a, "scale"_a, "query_scaling"_a, "sinks"_a.none(),
             "spans"_a.none(), "qkv"_a, "out"_a.noconvert(), unlocked);
}

}  // namespace halfbyte
