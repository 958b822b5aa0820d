// The binding that draws tokens. It reads halfbyte.backends.sampling.Draw objects as they are.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "../sampler.h"
#include "arrays.h"

namespace halfbyte {
namespace {

// The span is valid while `owner` lives.
template <class T>
std::span<const T> borrow(nb::handle owner, const char* name) {
  return span_of(nb::cast<Array<const T, 1>>(owner.attr(name), /*convert=*/false));
}

Draw read_draw(nb::handle from) {
  const auto read = [&]<class T>(const char* name, T& field) {
    field = nb::cast<T>(from.attr(name));
  };
  Draw draw;
  read("temperature", draw.temperature);
  read("top_k", draw.top_k);
  read("top_p", draw.top_p);
  read("top_p_first", draw.top_p_first);
  read("min_p", draw.min_p);
  read("typical_p", draw.typical_p);
  read("seed", draw.seed);
  read("position", draw.position);
  read("id_limit", draw.id_limit);
  read("given", draw.given);
  read("logprobs", draw.logprobs);
  read("processed_logprobs", draw.processed_logprobs);
  if (const nb::object adjustments = from.attr("adjustments"); !adjustments.is_none()) {
    draw.adjusted_ids = borrow<int32_t>(adjustments, "ids");
    draw.repetition = borrow<float>(adjustments, "repetition");
    draw.bias = borrow<float>(adjustments, "bias");
  }
  if (!from.attr("allowed").is_none()) draw.allowed = borrow<uint32_t>(from, "allowed");
  return draw;
}

nb::list sample_rows(Device& device, const Input& logits, const nb::tuple& requests) {
  require(logits.shape(0) == requests.size(), "each row of logits needs one draw");
  std::vector<Draw> draws;
  for (const nb::handle request : requests) draws.push_back(read_draw(request));
  std::vector<Drawn> results(draws.size());
  {
    const nb::gil_scoped_release unlocked;
    const size_t vocab = logits.shape(1);
    device.pool.for_each(draws.size(), logits.size(), [&](int64_t row) {
      results[row] =
          sample(device.kernels, span_of(logits).subspan(row * vocab, vocab), draws[row]);
    });
  }
  nb::list rows;
  for (const auto& [token, logprob, rank, top, failure] : results) {
    const nb::object reason = failure ? nb::cast(failure) : nb::none();
    rows.append(nb::make_tuple(token, logprob, rank, nb::tuple(nb::cast(top)), reason));
  }
  return rows;
}

}  // namespace

void bind_sampling(nb::module_& module) { module.def("sample", sample_rows); }

}  // namespace halfbyte
