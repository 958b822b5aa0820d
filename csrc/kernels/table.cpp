// Compiled once for each instruction set, into the namespace HALFBYTE_ISA.
#include "attention.h"
#include "delta_net.h"
#include "float_product.h"
#include "integer_product.h"
#include "latent_attention.h"
#include "low_rank.h"
#include "pack.h"
#include "quantize_inputs.h"
#include "quantize_weights.h"
#include "rowwise.h"

#define HALFBYTE_SPELL(name) #name
#define HALFBYTE_NAME(name) HALFBYTE_SPELL(name)

namespace halfbyte::HALFBYTE_ISA {

extern const Kernels kKernels = {
    .name = HALFBYTE_NAME(HALFBYTE_ISA),
    .panel_rows = kPanelRows,
    .pack = pack,
    .read_row = read_row,
    .quantize_inputs = quantize_inputs,
    .arrange_inputs = arrange_inputs,
    .multiply_integers = multiply_integers,
    .multiply_floats = multiply_floats,
    .shrink = shrink,
    .expand = expand,
    .quantize_weights = quantize_weights,
    .store_token = store_token,
    .attend = attend,
    .store_latent = store_latent,
    .attend_latent = attend_latent,
    .delta_net = delta_net,
    .add = add,
    .rms_norm = rms_norm,
    .center = center,
    .activate = activate,
    .sigmoid_gate = sigmoid_gate,
    .softcap = softcap,
    .rotate = rotate,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .read_through = read_through,
};

}  // namespace halfbyte::HALFBYTE_ISA
