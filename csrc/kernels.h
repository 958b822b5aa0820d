// The data that kernels work on, and the table of kernels that each instruction set fills in.
//
// A kernel does one thread's share of an operation. Its result for a row depends on that row's
// inputs alone: no sum is ordered by the batch's size or by how the work was shared.
#pragma once

#include <cstddef>
#include <cstdint>

namespace halfbyte {

// Static, so that no copy compiled for a newer processor can stand in for another's.
template <class T>
static constexpr T ceil_div(T value, decltype(+value) step) {
  return (value + step - 1) / step;
}

template <class T>
static constexpr T round_up(T value, decltype(+value) step) {
  return ceil_div(value, step) * step;
}

enum class Type { kFloat32, kFloat16, kBFloat16, kFloat8, kUInt8, kInt8, kPowerOfTwo };

static constexpr int size_of(Type type) {
  return type == Type::kFloat32 ? 4 : type == Type::kFloat16 || type == Type::kBFloat16 ? 2 : 1;
}

// A matrix in someone else's memory. Strides are in elements.
struct Strided {
  const void* data;
  Type type;
  int64_t rows, columns, row_stride, column_stride;
};

// ---- Matrices ----
//
// Rows are interleaved in panels of two vectors, one row a 32-bit lane, so no product needs a
// horizontal sum. A dense or float8 panel is [column][row]. Any other is a run of units of 32
// columns; a unit unpacks to 8 steps, and a step has 4 consecutive columns' codes in each lane.

constexpr int kUnitColumns = 32;
constexpr int kChunkColumns = 256;  // columns that are unpacked, and swept by every token, at once
constexpr int kMinGroup = 16, kMaxGroup = 128;
constexpr int kSmallTableBits = 7;

enum FactorName { kScale, kSubscale, kZero, kOffset, kSuboffset, kFactorCount };

struct PackedFactor {
  uint8_t* values = nullptr;  // [panel][entry][row]; null if the matrix has no such factor
  Type type = Type::kFloat32;
  int entries = 0, span = 0;  // of a row, and columns in each
  const int32_t* entry_of_group = nullptr;
};

enum class Levels { kUniform, kTable, kFloat8 };  // what a code stands for

// A matrix with a codebook keeps indices of runs of 4-bit codes. Its panel is a record for each
// chunk, with no more bits than GGUF's files have. A record is words of 32 bits, as [word][row]:
//
//   subscales  eight groups to a word, in four bits each: n stands for 2 * n + 1
//   signs      a word for each unit: bit i of each nibble goes to that nibble of the unit's word i
//   high       the bits of each index above its lowest 8, as a plane of codes (see panel.h)
//   low        the lowest 8 bits of four indices to a word
//
// Even signs and a shared top bit each save a word; codebook.h says how.
struct RecordLayout {
  int signs = 0, high = 0, low = 0, end = 0;  // in words from its start
};

struct PackedCodebook {
  const uint32_t* entries = nullptr;  // as words of a 4-bit unit; null if there is no codebook
  int width = 0;                      // columns in an entry: 4 or 8
  int high_bits = 0;
  bool has_subscales = false, has_signs = false;
  bool even_signs = false;      // each eighth sign is the XOR of the seven before it
  bool shared_top_bit = false;  // a unit's indices have the same one, and subscales have 3 bits
  RecordLayout whole, last;     // a panel's last record may have fewer units
};

// w = (level(code) - zero) * (scale * subscale) - offset * suboffset, or dense if bits is 0.
struct PackedMatrix {
  int rows = 0;
  int columns = 0;  // as stored: whole groups and whole units, if it is quantized
  int inputs = 0;
  const int32_t* input_index = nullptr;  // [columns], -1 for padding; null if in order
  uint8_t* data = nullptr;
  int64_t panel_bytes = 0;
  Type dense_type = Type::kFloat32;

  int bits = 0;
  int level_bits = 0;  // of what an integer product multiplies: the code, or its small_table entry
  int group = 0;       // a power of two from kMinGroup to kMaxGroup
  PackedFactor factors[kFactorCount];
  PackedCodebook codebook;
  Levels levels = Levels::kUniform;
  float table[256] = {};
  // For integer products: table[code] is close to table_step * (small_table[code] - table_zero).
  uint8_t small_table[64] = {};  // 16 entries, repeated to fill any vector
  float table_step = 1, table_zero = 0;
  // If this is not 0, groups are no wider than a unit, and each weight is its group's scale times
  // its integer level less this. Wide dot products then start from it, and need no offsets.
  int common_zero = 0;
};

// Where a row has one unit's codes: in which of a few 32-bit words, and where in it.
struct UnitWords {
  int32_t bytes[kUnitColumns], last_byte, count;
  int32_t word_of[kUnitColumns], shifts[kUnitColumns];
  bool one_code_a_word;  // every shift is 0
  bool steps_are_words;  // each step's four codes lie alike in the four bytes of one word
};

// Some bits of every code, where the file has them: at bit row_bits[r] + column_bits[c].
struct BitField {
  const uint8_t* data;
  int64_t bytes;
  const int64_t* row_bits;
  const int64_t* column_bits;
  int width, flip;
  const UnitWords* units = nullptr;  // worked out from column_bits, with a spare at the end
  int unit_bytes = 0;                // roughly how far one unit is from the next
};

// Rows are packed this many at a time: whole cache lines of a format that packs along the rows.
constexpr int kPackRows = 256;

// One token's share of a chunk in 8 bits: x[i] = scale * multiplier[block of i] * values[i].
// Blocks are units, or half units for groups of 16. The multiplier gives each block a scale of
// its own at no cost, since widening a 16-bit sum multiplies by something anyway.
struct QuantizedChunk {
  int8_t values[kChunkColumns];
  int32_t multipliers[kChunkColumns / kMinGroup];
  float group_sums[kChunkColumns / kMinGroup];  // of -multiplier * value
  float scale;
  int32_t starts[kChunkColumns / kMinGroup];  // for each block, the sum of -common_zero * value
};

constexpr int kFloatChunkColumns = 128;

struct Product {
  const PackedMatrix* matrix;
  const void* inputs;  // [chunk][token], of QuantizedChunk or of float[kFloatChunkColumns]
  int tokens;
  const float* bias;  // [rows], or null
  float* out;
  int64_t out_stride;
};

// ---- Attention ----

constexpr int kBlockTokens = 32;

// A row has the query heads, the keys and the values. With a latent, the one key's first `latent`
// elements are also the value; a row then has that part of every head, and then the rest of each.
struct Heads {
  int query, kv, dim, latent = 0;
};

// [block][layer][kv head] of {keys [dim][32], values [32][padded dim], 32 key and 32 value scales}.
// Entries of 8 and 16 bits are integers with a scale for each token's head: unlike float8 and
// float16, they cannot overflow. A latent has no values, and their scales are its rotary part's.
struct CacheLayer {
  uint8_t* data;
  int64_t block_bytes, head_bytes;
  int entry_bytes;  // 4 for float32, 2 for int16, 1 for int8
  int padded_dim;
  Heads heads;
};

// Consecutive tokens of one sequence, and consecutive query heads that share a KV head.
struct AttentionTask {
  const float* qkv;  // the first token's row
  float* out;        // likewise
  int64_t qkv_width;
  const int32_t* block_table;
  int position, tokens;
  int first_head, head_count;
  int window;
  const float* scales;  // of each token's scores
  const float* sinks;   // [query heads], or null
  int shared_end;       // if not 0, each token also sees the later positions below it

  // A latent is summed in segments, whose sums are added in order. So threads can take one each.
  int segment = -1;           // the only one to sum, or -1 for all
  float* partials = nullptr;  // [segment][token][head][partial_width], if they were summed apart
};

// Segments lengthen with the context, so that their number grows only as its logarithm.
static constexpr int64_t segment_start(int segment) {
  return segment < 32 ? 256 * segment : int64_t{256} * (32 + segment % 32) << (segment / 32 - 1);
}

// A query's weighted latents, and then its softmax.
static constexpr int partial_width(Heads heads) { return round_up(heads.latent, 32) + 16; }

// ---- Gated delta net ----

constexpr int kMostTaps = 16;

// A slot holds each head's matrix as [strip][key_dim][columns of the strip], and then the
// convolution's last inputs, laid out like its weights.
struct DeltaNet {
  int heads, key_heads, key_dim, value_dim, taps;
  float eps;
  const float* convolution;  // [query, key and value heads][taps][the head's dim]
  const float* log_decay;    // [heads]
  const float* time_bias;    // [heads]
  const float* norm;         // [value_dim]
};

// Consecutive tokens of one sequence, and one value head.
struct DeltaTask {
  const float* qkvz;     // [tokens][queries, keys, values, the output's gates]
  const float* gates;    // [tokens][each head's beta, each head's time step], before any function
  float* out;            // [tokens][heads * value_dim]
  const int32_t* slots;  // [tokens][read, write], or -1
  int tokens, head;
  float* states;
  int64_t slot_stride;
};

// ---- Adapters ----

constexpr int kRanksTogether = 4, kInputsTogether = 16, kOutputsTogether = 32;

// The first factors of all parts of an update, one above the other and padded with zeros.
struct PackedUpdate {
  const void* a;  // [ranks / 4][inputs / 16][4][16]
  Type type;      // float32 or float16, for the parts' `b` too
  int inputs;
};

// One matrix of a product: y = y * gain + bias + scale * (x a') b'.
struct UpdatePart {
  const void* b;             // [outputs / 32][rank][32]
  const float *bias, *gain;  // padded like `b`, or null
  int first_rank, rank, first_output;
  float scale;
};

// Some tokens of one adapter. Each has a row of inputs, one for x a', and one of outputs.
struct UpdateTask {
  const PackedUpdate* update;
  const float* const* x;
  float* const* ranks;
  float* const* y;
  int tokens;
};

// ---- Quantizing on load ----

enum class Method { kInt4, kInt8, kTable };

struct QuantizeTask {
  Strided weights;  // columns are contiguous
  Method method;
  int group;
  const float* table;  // [16], rising from -1 to 1
  uint8_t* codes;      // [rows][groups * group]
  float* scales;       // [rows][groups]
  float* offsets;      // [rows][groups]
};

// gate * sigmoid(slope * gate + cubic * gate^3) * (up + shift), after both are cut to the limit.
struct Activation {
  float slope = 1, cubic = 0, shift = 0, limit = __builtin_inff();
  bool erf = false;  // the normal distribution's integral replaces the sigmoid
};

struct Kernels {
  const char* name;
  int panel_rows;

  // Returns whether a code stands for no number. A codebook's signs are the last field.
  bool (*pack)(const BitField*, int field_count, const PackedMatrix&, int first_panel,
               int end_panel);
  void (*read_row)(const PackedMatrix&, int row, float* out);
  void (*quantize_inputs)(const PackedMatrix&, const float* x, int token, int tokens, void* out);
  void (*arrange_inputs)(const PackedMatrix&, const float* x, int token, int tokens, void* out);
  void (*multiply_integers)(const Product&, int first_panel, int end_panel);
  void (*multiply_floats)(const Product&, int first_panel, int end_panel);
  void (*shrink)(const UpdateTask&, int first_rank);  // kRanksTogether columns of x a'
  void (*expand)(const UpdateTask&, const UpdatePart&, int first_output, int end_output);
  void (*quantize_weights)(const QuantizeTask&, int first_panel, int end_panel);

  void (*store_token)(const CacheLayer&, const float* qkv, int block, int slot);
  void (*attend)(const CacheLayer&, const AttentionTask&);
  void (*store_latent)(const CacheLayer&, const float* qkv, int block, int slot);
  void (*attend_latent)(const CacheLayer&, const AttentionTask&);
  void (*delta_net)(const DeltaNet&, const DeltaTask&);

  void (*add)(float* x, const float* y, int count);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*center)(const float* x, int count, float* out);  // subtracts the mean
  // `up` may be null.
  void (*activate)(const Activation&, const float* gate, const float* up, int count, float* out);
  // x *= sigmoid(gate), where `gate` has `count` values or one for all.
  void (*sigmoid_gate)(float* x, const float* gate, bool one_gate, int count);
  void (*softcap)(float* x, float limit, int count);
  void (*rotate)(float* head, const float* cos, const float* sin, int half);

  // The largest value; NaN if any is NaN.
  float (*maximum)(const float* x, int count);
  // out = exp((x - shift) * factor). Returns the sum.
  double (*exponentiate)(const float* x, float shift, float factor, int count, float* out);
  // Reads memory as fast as the machine allows, to measure that. `bytes` is a multiple of 1024.
  uint32_t (*read_through)(const uint8_t* data, int64_t bytes);
};

}  // namespace halfbyte
