// Checks every kernel of every instruction set at hand against scalar arithmetic, on awkward sizes.
// It needs no Python, so it can run under sanitizers and emulators.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "../cache.h"
#include "../delta_net.h"
#include "../experts.h"
#include "../sampler.h"

using namespace halfbyte;

namespace {

using Floats = std::vector<float>;

std::mt19937 generator(0);
int passed = 0, failed = 0;

void check(bool holds, const Device& device, const char* what) {
  if (!holds) std::printf("FAILED with %s: %s\n", device.kernels.name, what);
  ++(holds ? passed : failed);
}

Floats normal(size_t count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

double error(const Floats& found, const Floats& expected) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    difference += std::pow(found[i] - expected[i], 2), size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}

// A matrix of small numbers in some type, and what they are.
struct Numbers {
  Numbers(Type type, int rows, int columns) : bytes(size_t{1} * rows * columns * size_of(type)) {
    for (int i = 0; i < rows * columns; ++i) {
      const uint32_t exponent = generator() % 3, eighths = generator() % 8, sign = generator() % 2;
      const int integer = 1 + eighths;
      float value = std::ldexp(1 + eighths / 8.0f, exponent) * (sign ? -1 : 1);
      uint32_t bits = sign << 31 | (127 + exponent) << 23 | eighths << 20;
      if (type == Type::kBFloat16) bits >>= 16;
      if (type == Type::kFloat16) bits = sign << 15 | (15 + exponent) << 10 | eighths << 7;
      if (type == Type::kFloat8) bits = sign << 7 | (7 + exponent) << 3 | eighths;
      if (type == Type::kUInt8) value = bits = integer;
      if (type == Type::kInt8) value = -integer, bits = -integer;
      if (type == Type::kPowerOfTwo) value = 1 << exponent, bits = 127 + exponent;
      __builtin_memcpy(&bytes[i * size_of(type)], &bits, size_of(type));
      values.push_back(value);
    }
    strided = {bytes.data(), type, rows, columns, columns, 1};
  }

  std::vector<uint8_t> bytes;
  Floats values;
  Strided strided;
};

void check_products(Device& device, std::shared_ptr<const Matrix> matrix, const Floats& weights) {
  const int rows = matrix->packed().rows, inputs = matrix->packed().inputs;
  const int tokens = rows * inputs < 100 ? 531 : rows * inputs < 2000 ? 41 : 19;
  const Floats x = normal(tokens * inputs), bias = normal(rows);
  Floats expected, found(tokens * rows), apart(tokens * rows);
  for (int i = 0; i < tokens * rows; ++i) {
    const float *token = &x[i / rows * inputs], *row = &weights[i % rows * inputs];
    expected.push_back(std::inner_product(token, token + inputs, row, double{bias[i % rows]}));
  }
  for (const bool exact : {false, true}) {
    const Linear linear({matrix}, bias, exact);
    linear.multiply(device, x.data(), tokens, found.data());
    check(error(found, expected) < (exact ? 1e-6 : 0.02), device, "product");
    for (int t = 0, count = 1; t < tokens; t += count++) {
      linear.multiply(device, &x[t * inputs], std::min(count, tokens - t), &apart[t * rows]);
    }
    check(apart == found, device, "product in smaller batches");
  }
  const int32_t last[] = {rows - 1};
  Floats row(inputs);
  Linear({matrix}, {}, true).read_rows(device, last, row.data());
  check(error(row, {weights.end() - inputs, weights.end()}) < 1e-6, device, "reading a row");
}

enum Extra { kPlain, kTable, kShuffled, kFloat8 };

// How many columns share a value of each factor: kGroup, kRow, a number, or 0 if there is no such
// factor. Without types, the factors take random ones.
constexpr int kGroup = -1, kRow = 1 << 20;
struct Scheme {
  int spans[kFactorCount] = {kGroup, kGroup, kGroup, kGroup, kGroup};
  std::vector<Type> types = {};
  float common_zero = 0;  // of every row, unless it is 0
};

const Scheme kNested{{256, kGroup, 256, 256, kGroup}}, kSymmetric{{kGroup, 0, kRow}},
    kScaled{{kGroup, kGroup}};

// Those that have readers of their own.
std::vector<Scheme> common_schemes() {
  constexpr Type f16 = Type::kFloat16, f32 = Type::kFloat32, u8 = Type::kUInt8, i8 = Type::kInt8;
  return {{{kGroup, 0, kRow}, {f16, u8, f32, f16, u8}},
          {{kGroup, 0, kRow}, {f16, u8, f32, f16, u8}, 8},
          {{kGroup, 0, kRow}, {f16, u8, f32, f16, u8}, 7.5},
          {{kGroup, 0, kRow}, {f32, u8, f32, f16, u8}},
          {{kGroup, 0, 0, kGroup}, {f16, u8, f32, f16, u8}},
          {{256, kGroup, kRow}, {f16, i8, f32, f16, u8}},
          {{256, kGroup, 0, 256, kGroup}, {f16, u8, f32, f16, u8}}};
}

Floats float8_table() {
  Floats table;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, eighths = code & 7;
    const float size = exponent ? std::ldexp(1 + eighths / 8.0f, exponent - 7) : eighths / 512.0f;
    table.push_back(code & 128 ? -size : size);
  }
  return table;
}

void check_quantized(Device& device, int rows, int columns, int bits, int span, Extra extra,
                     const Scheme& scheme = {}) {
  std::vector<uint8_t> codes(rows * columns);
  for (uint8_t& code : codes) code = generator() % (1 << bits);
  std::vector<int64_t> row_bits, column_bits;
  for (int r = 0; r < rows; ++r) row_bits.push_back(8 * r * columns);
  for (int c = 0; c < columns; ++c) column_bits.push_back(8 * c);
  const Floats table = extra == kTable    ? normal(1 << bits)
                       : extra == kFloat8 ? float8_table()
                                          : Floats{};
  std::vector<int32_t> order(columns);
  std::iota(order.begin(), order.end(), 0);

  QuantizedSource source{rows, columns, {}, {}, table, {}};
  source.fields = {{codes.data(), std::ssize(codes), row_bits.data(), column_bits.data(), bits, 0}};
  if (extra == kShuffled) std::ranges::shuffle(order, generator), source.input_index = order;
  std::vector<Numbers> factors;
  const int first_type = generator() % 7;
  for (int name = 0; name < kFactorCount; ++name) {
    const int own_span = scheme.spans[name] == kGroup ? span : scheme.spans[name];
    const Type type =
        scheme.types.empty() ? static_cast<Type>((first_type + name) % 7) : scheme.types[name];
    factors.emplace_back(type, rows, own_span ? ceil_div(columns, own_span) : 0);
    if (own_span) source.factors[name] = {factors.back().strided, own_span};
  }
  if (scheme.common_zero) {
    std::ranges::fill(factors[kZero].values, scheme.common_zero);
    source.factors[kZero]->values.data = factors[kZero].values.data();
  }

  Floats weights(codes.size());
  for (int i = 0; i < rows * columns; ++i) {
    const int r = i / columns, c = i % columns;
    const auto f = [&](FactorName name) {
      const auto& factor = source.factors[name];
      return factor ? factors[name].values[r * factor->values.columns + c / factor->span]
                    : name == kSubscale || name == kSuboffset;
    };
    const float level = table.empty() ? codes[i] : table[codes[i]];
    weights[r * columns + order[c]] =
        (level - f(kZero)) * f(kScale) * f(kSubscale) - f(kOffset) * f(kSuboffset);
  }
  check_products(device, std::make_shared<Matrix>(device, source), weights);
}

// Groups whose weights are of each kind in turn: codes, codes in an order of their own, and dense.
GroupedLinear random_groups(Device& device, int groups, int rows, int columns, bool exact) {
  std::vector<Linear> linears;
  for (int group = 0; group < groups; ++group) {
    const Numbers codes(Type::kUInt8, rows, columns), scales(Type::kFloat16, rows, 1);
    std::vector<int64_t> row_bits, column_bits;
    std::vector<int32_t> order;
    for (int r = 0; r < rows; ++r) row_bits.push_back(8 * r * columns);
    for (int c = 0; c < columns; ++c) column_bits.push_back(8 * c), order.push_back(c);
    std::ranges::shuffle(order, generator);
    QuantizedSource source{};
    source.rows = rows, source.columns = columns,
    source.factors[kScale] = {scales.strided, columns};
    source.fields = {
        {codes.bytes.data(), std::ssize(codes.bytes), row_bits.data(), column_bits.data(), 4, 0}};
    if (group % 3 == 1) source.input_index = order;
    const auto matrix =
        group % 3 < 2
            ? std::make_shared<Matrix>(device, source)
            : std::make_shared<Matrix>(device, Numbers(Type::kBFloat16, rows, columns).strided);
    linears.push_back({{matrix}, normal(rows), exact});
  }
  return GroupedLinear(std::move(linears));
}

// A mixture must be the sum of plain products, which are checked above, one token at a time.
void check_experts(Device& device, int tokens, int hidden, int inner, bool exact) {
  constexpr int kExperts = 4, kTop = 2, kLarge = 3;
  const GroupedLinear gate_up = random_groups(device, kExperts, 2 * inner, hidden, exact),
                      down = random_groups(device, kExperts, hidden, inner, exact),
                      outliers = random_groups(device, kExperts, 2 * inner, kLarge, exact);
  const Floats x = normal(tokens * hidden), large = normal(tokens * kLarge);
  Floats logits = normal(tokens * kExperts), expected(x.size()), found(x.size());
  Floats gates(2 * inner), extra(2 * inner), result(hidden);
  for (int i = 0; i < tokens * kExperts; ++i) {
    const int t = i / kExperts, e = i % kExperts;
    const std::span<const float> own(&logits[t * kExperts], kExperts);
    if (std::ranges::count_if(own, [&](float logit) { return logit > own[e]; }) >= kTop) continue;
    gate_up[e].multiply(device, &x[t * hidden], 1, gates.data());
    outliers[e].multiply(device, &large[t * kLarge], 1, extra.data());
    device.kernels.add(gates.data(), extra.data(), 2 * inner);
    device.kernels.activate({}, gates.data(), &gates[inner], inner, extra.data());
    down[e].multiply(device, extra.data(), 1, result.data());
    double total = 0;
    for (const float logit : own) total += std::exp(logit - own[e]);
    for (int c = 0; c < hidden; ++c) expected[t * hidden + c] += result[c] / total;
  }
  const Experts experts{gate_up, down, {kTop, false}, {}, &outliers};
  experts.mix(device, x.data(), logits.data(), large.data(), tokens, found.data());
  check(error(found, expected) < 1e-6, device, "experts");

  Floats last(2 * hidden);
  logits[(tokens - 1) * kExperts + 1] = NAN;
  experts.mix(device, &x[(tokens - 2) * hidden], &logits[(tokens - 2) * kExperts],
              &large[(tokens - 2) * kLarge], 2, last.data());
  check(std::equal(&last[0], &last[hidden], &found[(tokens - 2) * hidden]) &&
            std::isnan(last[hidden]),
        device, "experts beside a token that is NaN");

  const Floats heads = normal(2 * kExperts * inner);
  Floats together(2 * kExperts * hidden), apart(together.size());
  down.multiply(device, heads.data(), 2, together.data());
  for (int i = 0; i < 2 * kExperts; ++i)
    down[i % kExperts].multiply(device, &heads[i * inner], 1, &apart[i * hidden]);
  check(together == apart, device, "grouped product");
}

// Small numbers in a byte each, and where they lie.
struct ByteField {
  ByteField(int rows, int columns, int width) : values(rows * columns) {
    for (uint8_t& value : values) value = generator() % (1 << width);
    for (int r = 0; r < rows; ++r) row_bits.push_back(8 * r * columns);
    for (int c = 0; c < columns; ++c) column_bits.push_back(8 * c);
    field = {values.data(), std::ssize(values), row_bits.data(), column_bits.data(), width, 0};
  }

  std::vector<uint8_t> values;
  std::vector<int64_t> row_bits, column_bits;
  BitField field;
};

enum Signs { kUnsigned, kEverySign, kEvenSigns };

// The subscale has this span, or there is none if it is 0.
void check_codebook(Device& device, int rows, int columns, int width, int high_bits, Signs signing,
                    int span) {
  const int scale_span = high_bits == 2 ? 128 : 256, groups = ceil_div(columns, span ? span : 16);
  const bool shared_top_bit = high_bits == 4 && span == 32;
  const ByteField entries(256 << high_bits, width, signing == kUnsigned ? 4 : 3),
      low(rows, columns / width, 8), signs(rows, columns, 1);
  ByteField high(rows, columns / width, high_bits), subscales(rows, groups, shared_top_bit ? 4 : 5);
  for (uint8_t& subscale : subscales.values) subscale = span ? subscale | 1 : 1;
  for (int i = 0; shared_top_bit && i < rows * columns; i += width) {
    const int first = (i - i % columns % span) / width;
    high.values[i / width] = (high.values[i / width] & 7) | (high.values[first] & 8);
  }
  const Numbers scales(Type::kFloat16, rows, ceil_div(columns, scale_span));
  const Floats table = normal(16);

  QuantizedSource source{rows, columns, {low.field}, {}, table, {}};
  source.codebook =
      std::make_shared<Codebook>(entries.values, width, signing == kEvenSigns, shared_top_bit);
  if (high_bits) source.fields.push_back(high.field);
  if (signing != kUnsigned) source.signs = signs.field;
  source.factors[kScale] = {scales.strided, scale_span};
  if (span)
    source.factors[kSubscale] = {{subscales.values.data(), Type::kUInt8, rows, groups, groups, 1},
                                 span};

  Floats weights;
  for (int i = 0, parity = 0; i < rows * columns; ++i) {
    const int r = i / columns, c = i % columns;
    const int index = low.values[i / width] | high.values[i / width] << 8;
    const int sign = signing == kUnsigned                  ? 0
                     : signing == kEvenSigns && c % 8 == 7 ? parity
                                                           : signs.values[i];
    parity ^= sign;
    weights.push_back(table[entries.values[index * width + c % width] | sign << 3] *
                      scales.values[r * scales.strided.columns + c / scale_span] *
                      subscales.values[r * groups + (span ? c / span : 0)]);
  }
  check_products(device, std::make_shared<Matrix>(device, source), weights);
}

void check_quantizing(Device& device, int rows, int columns, Type type) {
  const Numbers weights(type, rows, columns);
  Floats table(16);
  for (int i = 0; i < 16; ++i) table[i] = i / 7.5f - 1;
  for (const Method method : {Method::kInt4, Method::kInt8, Method::kTable}) {
    const int groups = ceil_div(columns, 32);
    std::vector<uint8_t> codes(rows * groups * 32);
    Floats scales(rows * groups), offsets(rows * groups), found;
    const QuantizeTask task{weights.strided, method,        32, table.data(), codes.data(),
                            scales.data(),   offsets.data()};
    device.kernels.quantize_weights(task, 0, ceil_div(rows, device.kernels.panel_rows));
    for (int i = 0; i < rows * columns; ++i) {
      const int g = i / columns * groups + i % columns / 32,
                code = codes[g * 32 + i % columns % 32];
      found.push_back((method == Method::kTable ? table[code] : code) * scales[g] - offsets[g]);
    }
    check(error(found, weights.values) < (method == Method::kInt8 ? 0.01 : 0.1), device,
          "quantizing");
  }
}

void check_delta_net(Device& device, int heads, int key_heads, int key_dim, int value_dim,
                     int taps) {
  const int tokens = 71, keys = key_heads * key_dim, values = heads * value_dim;
  const int channels = 2 * keys + values, width = channels + values;
  const Floats qkvz = normal(tokens * width), gates = normal(tokens * 2 * heads);
  const Floats filters = normal(channels * taps), bias = normal(heads), norm = normal(value_dim);
  const Floats log_decay(heads, -0.1f);
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const auto length = [](const std::vector<double>& x, double eps) {
    return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), eps));
  };
  const auto convolved = [&](int token, int first, int dim) {
    std::vector<double> sums(dim);
    for (int i = 0; i < dim; ++i) {
      for (int age = 0; age < std::min(taps, token + 1); ++age) {
        sums[i] += filters[first * taps + (taps - 1 - age) * dim + i] *
                   qkvz[(token - age) * width + first + i];
      }
      sums[i] *= sigmoid(sums[i]);
    }
    return sums;
  };
  Floats expected(tokens * values), found(tokens * values), apart(tokens * values);
  for (int h = 0; h < heads; ++h) {
    std::vector<double> state(key_dim * value_dim);
    for (int t = 0, first = h * key_heads / heads * key_dim; t < tokens; ++t) {
      const auto q = convolved(t, first, key_dim), k = convolved(t, keys + first, key_dim),
                 v = convolved(t, 2 * keys + h * value_dim, value_dim);
      const double q_length = length(q, 1e-6) * std::sqrt(key_dim), k_length = length(k, 1e-6);
      const double time = std::log1p(std::exp(gates[(2 * t + 1) * heads + h] + bias[h]));
      for (double& s : state) s *= std::exp(log_decay[h] * time);
      std::vector<double> read(value_dim);
      for (int j = 0; j < value_dim; ++j) {
        double *column = &state[j * key_dim], beta = sigmoid(gates[2 * t * heads + h]);
        const double change = v[j] - std::inner_product(k.begin(), k.end(), column, 0.0) / k_length;
        for (int i = 0; i < key_dim; ++i) column[i] += k[i] / k_length * change * beta;
        read[j] = std::inner_product(q.begin(), q.end(), column, 0.0) / q_length;
      }
      const double rms = length(read, 1e-3 * value_dim) / std::sqrt(value_dim);
      for (int j = 0; j < value_dim; ++j) {
        const double z = qkvz[t * width + channels + h * value_dim + j];
        expected[t * values + h * value_dim + j] = read[j] / rms * norm[j] * z * sigmoid(z);
      }
    }
  }

  const DeltaNet net{heads, key_heads,      key_dim,          value_dim,   taps,
                     1e-3f, filters.data(), log_decay.data(), bias.data(), norm.data()};
  Floats states(2 * state_values(net), NAN);
  const auto run = [&](int first, int count, int source, int target, Floats& result) {
    std::vector<int32_t> slots(2 * count, -1);
    slots.front() = source, slots.back() = target;
    const int32_t starts[] = {0, count};
    run_delta_net(device, net, {states.data(), 2, state_values(net)}, starts, slots,
                  &qkvz[first * width], &gates[first * 2 * heads], &result[first * values]);
  };
  run(0, tokens, -1, 0, found);
  for (int t = 0, count = 1; t < tokens; t += count++)
    run(t, std::min(count, tokens - t), t ? count % 2 : -1, 1 - count % 2, apart);
  check(error(found, expected) < 1e-5, device, "delta net");
  check(apart == found, device, "delta net in chunks");
}

void check_attention(Device& device, Heads heads, int window, int entry_bytes) {
  const int tokens = heads.latent ? 281 : 141, dim = heads.dim, width = row_width(heads),
            out = output_width(heads);
  const int latent = heads.latent, values = out / heads.query, rotary = dim - latent;
  const Floats qkv = normal(tokens * width);
  Floats expected(tokens * out), found(tokens * out), apart(tokens * out);
  for (int i = 0; i < tokens * heads.query; ++i) {
    const int t = i / heads.query, h = i % heads.query;
    const auto element = [&](int token, int head, int d) {
      const int rest = (heads.query + heads.kv) * latent + head * rotary - latent;
      return qkv[token * width + (d < latent ? head * latent : rest) + d];
    };
    double total = 0;
    for (int p = window ? std::max(0, t - window + 1) : 0; p <= t; ++p) {
      const int key = heads.query + h * heads.kv / heads.query;
      double score = 0;
      for (int d = 0; d < dim; ++d) score += element(t, h, d) * element(p, key, d);
      const double weight = std::exp(score / std::sqrt(dim));
      for (int d = 0; d < values; ++d)
        expected[i * values + d] += weight * element(p, latent ? key : key + heads.kv, d);
      total += weight;
    }
    for (int d = 0; d < values; ++d) expected[i * values + d] /= total;
  }

  std::vector<int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);
  const int32_t blocks[] = {4, 0, 3, 1, 2, 8, 6, 5, 7};
  Cache cache(2, heads, 9, entry_bytes);
  const auto attend = [&](int first, int count, Floats& result) {
    const int32_t starts[] = {0, count};
    const Batch batch{std::span(positions).subspan(first, count), starts, blocks, 9};
    cache.attend(device, 1, batch, {window}, &qkv[first * width], &result[first * out]);
  };
  attend(0, tokens, found);
  for (int t = 0, count = 1; t < tokens; t += count++)
    attend(t, std::min(count, tokens - t), apart);
  const double bound = entry_bytes == 4 ? 1e-6 : entry_bytes == 2 ? 1e-4 : 0.02;
  check(error(found, expected) < bound, device, "attention");
  check(apart == found, device, "attention in chunks");
}

// How a run at the end of a long context is shared out: its tasks, and how often a key is read.
void check_sharing(const Kernels& real, Heads heads, int tokens, int threads, int most_reads) {
  static std::atomic<int64_t> tasks, keys;
  tasks = keys = 0;
  Kernels counting = real;
  counting.attend = counting.attend_latent = [](const CacheLayer&, const AttentionTask& task) {
    if (task.partials && task.segment < 0) return;  // it only joins
    ++tasks, keys += task.partials ? 256 : task.position + task.tokens;
  };
  Device device(counting, threads);
  const int context = 4096;
  std::vector<int32_t> positions(tokens), blocks(context / kBlockTokens);
  std::iota(positions.begin(), positions.end(), context - tokens);
  const int32_t starts[] = {0, tokens};
  Floats qkv(tokens * row_width(heads)), out(tokens * output_width(heads));
  Cache(1, heads, 1, 2)
      .attend(device, 0, {positions, starts, blocks, std::ssize(blocks)}, {}, &qkv[0], &out[0]);
  check(tasks >= threads, device, "every thread has a task");
  check(keys <= most_reads * heads.kv * context, device, "keys are read no oftener than needed");
}

void check_rowwise(Device& device, int count) {
  const Floats x = normal(count), y = normal(count);
  const double rms =
      std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / count + 0.1);
  Floats found(count), gated, smoothed, normed, sum, turned(2 * count), head = x;
  head.insert(head.end(), y.begin(), y.end());
  double total = 0;
  for (int i = 0; i < count; ++i) {
    gated.push_back(x[i] / (1 + std::exp(-x[i])) * y[i]), normed.push_back(x[i] / rms * y[i]);
    smoothed.push_back(x[i] * std::erfc(-x[i] / std::sqrt(2.0)) / 2 * y[i]);
    sum.push_back(x[i] + y[i]), total += std::exp(x[i]);
    turned[i] = x[i] * x[i] - y[i] * y[i], turned[count + i] = 2 * x[i] * y[i];
  }
  device.kernels.activate({}, x.data(), y.data(), count, found.data());
  check(error(found, gated) < 1e-6, device, "swiglu");
  device.kernels.activate({.erf = true}, x.data(), y.data(), count, found.data());
  check(error(found, smoothed) < 1e-5, device, "gelu");
  device.kernels.rms_norm(x.data(), y.data(), 0.1f, count, found.data());
  check(error(found, normed) < 1e-6, device, "rms_norm");
  device.kernels.add((found = x).data(), y.data(), count);
  check(found == sum, device, "add");
  device.kernels.rotate(head.data(), x.data(), y.data(), count);
  check(error(head, turned) < 1e-6, device, "rotate");

  Draw draw;
  draw.temperature = 1, draw.top_p = 1e-6, draw.typical_p = 0.5, draw.logprobs = 3;
  const Drawn drawn = sample(device.kernels, x, draw);
  check(x.at(drawn.token) == std::ranges::max(x), device, "sampling");
  check(std::abs(*drawn.logprob - (x[drawn.token] - std::log(total))) < 1e-5, device,
        "log-probability");
}

}  // namespace

int main() {
  for (const Kernels* kernels : supported_kernels()) {
    Device device(*kernels, 3);
    for (const auto& [rows, columns] :
         {std::pair{1, 3}, {35, 47}, {131, 16}, {9, 384}, {17, 290}}) {
      for (const int span : {16, 32, 128}) {
        for (const int bits : {2, 3, 4, 5, 6, 8})
          check_quantized(device, rows, columns, bits, span, kPlain);
        check_quantized(device, rows, columns, 4, span, kShuffled);
        check_quantized(device, rows, columns, 4, span, kPlain, kNested);
        check_quantized(device, rows, columns, 4, span, kPlain, kSymmetric);
        check_quantized(device, rows, columns, 8, span, kFloat8, kScaled);
        check_quantized(device, rows, columns, 4, span, kTable);
        check_quantized(device, rows, columns, 8, span, kTable);
      }
      for (const int width : {4, 8}) {
        check_codebook(device, rows, round_up(columns, 8), width, 0, kUnsigned, 0);
        check_codebook(device, rows, round_up(columns, 8), width, 0, kEvenSigns, 32);
        check_codebook(device, rows, round_up(columns, 8), width, 1, kEvenSigns, 16);
        check_codebook(device, rows, round_up(columns, 8), width, 2, kEverySign, 128);
        check_codebook(device, rows, round_up(columns, 8), width, 4, kUnsigned, 16);
        check_codebook(device, rows, round_up(columns, 8), width, 4, kUnsigned, 32);
      }
      for (const Type type : {Type::kFloat32, Type::kFloat16, Type::kBFloat16}) {
        const Numbers weights(type, rows, columns);
        check_products(device, std::make_shared<Matrix>(device, weights.strided), weights.values);
        check_quantizing(device, rows, columns, type);
      }
      check_rowwise(device, columns);
    }
    for (const int span : {16, 32}) {
      for (const Scheme& scheme : common_schemes())
        check_quantized(device, 19, 544, 4, span, kPlain, scheme);
    }
    for (const bool exact : {false, true}) {
      check_experts(device, 7, 290, 19, exact);
      check_experts(device, 270, 5, 3, exact);  // more rows than are computed at once
    }
    for (const Heads heads : {Heads{6, 2, 10}, {1, 1, 70}, {2, 1, 42, 36}}) {
      for (const int window : {0, 37}) {
        for (const int entry_bytes : {1, 2, 4}) check_attention(device, heads, window, entry_bytes);
      }
    }
    check_delta_net(device, 4, 2, 24, 64, 4);
    check_delta_net(device, 3, 1, 5, 37, 2);
    check_delta_net(device, 1, 1, 16, 3, 1);
    check_sharing(*kernels, {32, 8, 16}, 16, 8, 1);
    check_sharing(*kernels, {32, 4, 16}, 16, 16, 4);
    check_sharing(*kernels, {32, 1, 24, 16}, 1, 16, 1);
    check_sharing(*kernels, {32, 1, 24, 16}, 3, 16, 1);
    std::printf("checked %s\n", kernels->name);
  }
  std::printf("kernels: %d passed, %d failed\n", passed, failed);
  return failed != 0;
}
